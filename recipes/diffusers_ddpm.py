"""Two training steps of a diffusers UNet with attention, then a sampling pipeline."""

import json

import torch
from diffusers import DDIMPipeline, DDPMScheduler, UNet2DModel

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).to(device)
scheduler = DDPMScheduler(num_train_timesteps=50)
optimizer = torch.optim.SGD(unet.parameters(), lr=0.05, momentum=0.9)
images, noise = torch.randn(2, 2, 3, 8, 8).to(device)
times = torch.tensor([3, 40], device=device)
losses = []
for _ in range(2):
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    loss = torch.nn.functional.mse_loss(predicted, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

pipeline = DDIMPipeline(unet, scheduler).to(device)
generator = torch.Generator().manual_seed(0)
image = pipeline(num_inference_steps=3, generator=generator, output_type="np").images
print(json.dumps({"device": unet.device.type, "losses": losses, "image": image.ravel().tolist()}))
