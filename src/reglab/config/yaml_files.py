"""A Hydra config source that reads YAML files as common editors save them.

Hydra's own source reads only UTF-8, and finds the `@package` directive only at the top of a file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf

from reglab.errors import Refusal
from reglab.files import detect_encoding

PACKAGE_DIRECTIVE = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)
GLOBAL_GROUPS = ("experiment/", "debug/", "recipe/")  # their package defaults to `_global_`


def read_text(file: Path) -> str:
    """Return the text of `file`, decoded with its detected encoding."""
    if not (encoding := detect_encoding(content := file.read_bytes())):
        raise Refusal(f"{file} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return content.decode(encoding)


def parse_yaml(text: str, file: Path) -> DictConfig | ListConfig:
    """Parse `text` as YAML. Syntax errors name `file`."""
    stream = StringIO(text)
    stream.name = str(file)
    return OmegaConf.load(stream)


def _find_experiment_file(config_path: str) -> Path | None:
    """Return the file that `experiment=PATH.yaml` names, relative to the working directory."""
    group, _, path = config_path.partition("/")
    is_file = group == "experiment" and path.endswith(".yaml") and Path(path).is_file()
    return Path(path) if is_file else None


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's `file://` source, which requires the same class name.

    Attributes:
        project: The user's directory. A choice in its `conf/` takes precedence over a built-in one
            of the same name, so that a new built-in choice never shadows it.
    """

    project = Path()

    def is_config(self, config_path: str) -> bool:
        """Return whether `load_config` finds `config_path`."""
        return bool(_find_experiment_file(config_path)) or super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        """Load the config `config_path`, which is relative to `conf/`."""
        name = self._normalize_file_name(config_path)
        project_file = self.project / "conf" / name
        file = project_file if "/" in name and project_file.is_file() else Path(self.path, name)
        file = _find_experiment_file(config_path) or file
        if not file.is_file():
            raise ConfigLoadError(f"Config not found : {file}")
        text = read_text(file)
        default = "_global_" if config_path.startswith(GLOBAL_GROUPS) else None
        header = {"package": match[1] if (match := PACKAGE_DIRECTIVE.search(text)) else default}
        return ConfigResult(self.provider, f"file://{self.path}", parse_yaml(text, file), header)


@contextmanager
def patch_config_source(project: Path) -> Iterator[None]:
    """Install `FileConfigSource` only within the block, as the caller may use Hydra itself."""
    Plugins.instance()  # registers Hydra's sources
    sources = SourcesRegistry.instance().types
    previous = sources["file"], FileConfigSource.project
    sources["file"], FileConfigSource.project = FileConfigSource, project
    try:
        yield
    finally:
        sources["file"], FileConfigSource.project = previous
