"""Wrappers that give PySide6 objects PythonQt's behaviour. Where PythonQt fails silently, they raise an exception."""

import functools
import inspect
import sys

from PySide6 import QtCore

# Qt 6 has these and Qt 5.15, on which Slicer is released, does not.
QT6_ONLY = {"checkStateChanged(Qt::CheckState)", "labelDrawingMode", "accessibleIdentifier", "keyboardSearchFlags"}
# Members of PySide's classes that PythonQt does not offer.
PYSIDE_ONLY = {"emit", "receivers", "raise_", "find", "connectNotify", "disconnectNotify", "staticMetaObject"}
PYSIDE_ONLY |= {"create", "internalWinId", "isTopLevel", "topLevelWidget", "updateMicroFocus"}
PYSIDE_ONLY |= {"del_", "print_", "intervalAsDuration", "remainingTimeAsDuration"}
_PROTECTED_SLOTS_BY_CLASS = {}


class StandIn:
    """The base of emulated C++ classes. Python sees their Qt properties, `METHODS`, `SIGNALS` and Qt base class."""

    METHODS = ()
    SIGNALS = ()

    @functools.cached_property
    def slots(self):
        return {signature: [] for signature in self.SIGNALS}

    def invoke_slots(self, signature, *arguments):
        if not self.signalsBlocked():
            for slot in list(self.slots[signature]):
                slot(*arguments)


class WrapperType(type):
    def __getattr__(cls, name):
        """Return a static method or enum value. PythonQt puts these on the class, never on a nested type."""
        member = getattr(cls._class, name)
        if name.startswith("_") or isinstance(member, type):
            raise AttributeError(f"{cls.__name__} has no attribute named {name!r}")
        return _wrap_method(member) if callable(member) else member


class Wrapper(metaclass=WrapperType):
    _class = object

    def __init__(self, *arguments):
        pyside_object = self._class
        if "eventFilter" in vars(type(self)):

            def eventFilter(_pyside_object, watched, event):
                return self.eventFilter(wrap(watched), wrap(event))

            pyside_object = type(pyside_object.__name__, (pyside_object,), {"eventFilter": eventFilter})
        self.__dict__["_pyside_object"] = pyside_object(*unwrap(arguments))

    def __getattr__(self, name):
        pyside_object = self._pyside_object
        if meta_property := _find_property(pyside_object, name):
            return wrap(pyside_object.property(meta_property.name()))
        if name in PYSIDE_ONLY or not _is_method(pyside_object, name):
            raise AttributeError(f"{type(self).__name__} has no attribute named {name!r}")
        return _wrap_method(getattr(pyside_object, name))

    def __setattr__(self, name, value):
        if name.startswith("_") and "eventFilter" in vars(type(self)):  # A Python subclass may add attributes.
            self.__dict__[name] = value
            return
        # QTimer's static method of this name hides its property.
        meta_property = name != "singleShot" and _find_property(self._pyside_object, name)
        if not (meta_property and meta_property.isWritable()):
            raise AttributeError(f"{name!r} is not a writable property of {type(self).__name__}")
        if type(value).__module__ == "numpy" or not self._pyside_object.setProperty(
            meta_property.name(), unwrap(value)
        ):
            raise TypeError(f"{type(self).__name__}.{name} does not accept {value!r}")

    def __eq__(self, other):
        return self._pyside_object == unwrap(other)

    def __hash__(self):
        return hash(self._pyside_object)

    def className(self):
        return type(self).__name__

    def connect(self, signature, function):
        pyside_object, slot = self._pyside_object, _create_slot(function)
        if signature in getattr(pyside_object, "SIGNALS", ()):
            pyside_object.slots[signature].append(slot)
        elif signature in QT6_ONLY or pyside_object.metaObject().indexOfSignal(signature) < 0:
            raise TypeError(f"{type(self).__name__} has no signal {signature}")
        else:
            QtCore.QObject.connect(pyside_object, QtCore.SIGNAL(signature), slot)
        return True


@functools.cache
def get_wrapper_class(pyside_class):
    parent = next((base for base in pyside_class.__bases__ if _is_qt_class(base)), None)
    return WrapperType(
        pyside_class.__name__, (get_wrapper_class(parent) if parent else Wrapper,), {"_class": pyside_class}
    )


def wrap(value):
    if isinstance(value, list | tuple):
        return tuple(map(wrap, value))
    if not _is_qt_class(type(value)) or hasattr(type(value), "__members__"):
        return value
    wrapper = object.__new__(get_wrapper_class(type(value)))
    wrapper.__dict__["_pyside_object"] = value
    return wrapper


def unwrap(value):
    if isinstance(value, list | tuple):
        return [unwrap(item) for item in value]
    return value._pyside_object if isinstance(value, Wrapper) else value


def _is_qt_class(cls):
    return any(base.__module__.startswith("PySide6") for base in cls.__mro__)


def _find_property(pyside_object, name):
    if not isinstance(pyside_object, QtCore.QObject) or name in QT6_ONLY:
        return None
    meta = pyside_object.metaObject()
    index = meta.indexOfProperty("objectName" if name == "name" else name)
    return meta.property(index) if index >= 0 else None


def _is_method(pyside_object, name):
    if name in getattr(pyside_object, "METHODS", ()):
        return True
    member = getattr(
        next(base for base in type(pyside_object).__mro__ if base.__module__.startswith("PySide6")), name, None
    )
    return (
        callable(member)
        and not isinstance(member, QtCore.Signal | type)
        and name not in _find_protected_slots(pyside_object)
    )


def _find_protected_slots(pyside_object):
    if type(pyside_object) not in _PROTECTED_SLOTS_BY_CLASS:
        meta = pyside_object.metaObject() if isinstance(pyside_object, QtCore.QObject) else None
        slots = [meta.method(index) for index in range(meta.methodCount() if meta else 0)]
        public = {slot.name().toStdString() for slot in slots if slot.access() == slot.Access.Public}
        _PROTECTED_SLOTS_BY_CLASS[type(pyside_object)] = {slot.name().toStdString() for slot in slots} - public
    return _PROTECTED_SLOTS_BY_CLASS[type(pyside_object)]


def _wrap_method(method):
    return lambda *arguments: wrap(method(*unwrap(arguments)))


def _create_slot(function):
    """Wrap `function` as PythonQt calls it. Only plain functions have surplus arguments dropped."""
    argument_count = None
    if inspect.isfunction(function) or inspect.ismethod(function):
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            argument_count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)

    def slot(*arguments):
        try:
            function(*wrap(arguments[:argument_count]))
        except Exception:
            sys.excepthook(*sys.exc_info())

    return slot
