"""The errors that Ingot raises."""


class Error(Exception):
    """The base of every error that Ingot raises."""


class ExportError(Error):
    """The model cannot be packaged, or the package does not match it."""


class PackageError(Error):
    """A file cannot be read or written, is damaged or too new, or has no plan for the device."""


class InputError(Error):
    """An argument, or a new weight, does not fit the model."""


class DeviceError(Error):
    """The device, its driver, a library, a kernel or a host function failed."""
