"""What a chat template does, found out from the prompts that it renders."""
