"""The interface of Meta's AOT-Tensor, served by Ingot. Its programs move over by changing the import prefix."""
