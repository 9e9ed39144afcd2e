"""Stable-Baselines3's PPO learns to balance a pole. It needs `stable-baselines3`.

opshim run --emulate directml examples/ppo_cartpole.py
"""

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy


def main() -> None:
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, batch_size=128, learning_rate=2e-3, seed=0)
    agent.learn(total_timesteps=5120)
    # A policy that acts at random scores about 22, and an episode ends at 500.
    reward, _ = evaluate_policy(agent, agent.get_env(), n_eval_episodes=5)
    print(f"mean reward {reward:.0f} on {next(agent.policy.parameters()).device}")


if __name__ == "__main__":
    main()
