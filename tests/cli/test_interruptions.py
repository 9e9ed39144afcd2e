from tests.shared.interruptions import check_interrupt, check_kill


def test_ctrl_c_restores_the_files_and_gives_the_report(tmp_path):
    check_interrupt(tmp_path, "SIGINT", "--emulate", "ocl")


def test_a_killed_audit_ends_its_script_and_restores_the_files(tmp_path):
    check_kill(tmp_path, "--emulate", "ocl")
