from sct_gpu.cli import main

main(prog_name="sct-gpu")
