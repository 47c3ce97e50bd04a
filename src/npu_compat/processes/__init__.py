"""What reaches beyond one process: the start-up hook, environment variables and nvidia-smi."""
