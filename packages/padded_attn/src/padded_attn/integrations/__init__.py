"""Plugs the kernel into other libraries, or stands in for one. A library is imported only when `register` is called."""
