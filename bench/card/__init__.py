"""Check and time jaxnorm on the GPU of this machine, and write the file that `auto` consults."""
