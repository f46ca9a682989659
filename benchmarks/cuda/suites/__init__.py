"""Times nbquant on the current GPU beside torch, torch.compile and a device-to-device copy."""
