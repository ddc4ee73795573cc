"""Every use of PyTorch's private API, and all that differs between its releases from 2.11 on."""
