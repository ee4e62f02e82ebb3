"""Plugs the kernel into other libraries. Each module imports its library only when `register` is called."""
