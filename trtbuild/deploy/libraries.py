"""How a plugin library gets its plugins into TensorRT's registry, as the names in its symbol table tell."""

from trtbuild.deploy.bundle import Bundle
from trtbuild.support.content import File
from trtbuild.support.errors import InputError


def _names(library: File, *symbols: str) -> bool:
    content = library.joined()
    return any(f"{symbol}\0".encode() in content for symbol in symbols)


def offers_creators(library: File) -> bool:
    """Whether it has the entry point that the registry's `loadLibrary` calls."""
    return _names(library, "getCreators", "getPluginCreators")


def require_self_registering(bundle: Bundle, tool: str) -> None:
    """For a tool that only opens a library, and never hands it to the registry."""
    for name, library in bundle.libraries.items():
        if offers_creators(library) and not _names(library, "getPluginRegistry", "getBuilderPluginRegistry"):
            raise InputError(
                f"{name} offers its plugins only through getCreators, which {tool} never calls. "
                "Add REGISTER_TENSORRT_PLUGIN for each creator to the library, and build again."
            )
