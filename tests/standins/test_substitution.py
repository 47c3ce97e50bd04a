"""Which library an import gives: the real one if it works, ours if it is absent or cannot load."""

import textwrap

import pytest

from npu_compat.standins.table import STAND_INS
from support import laptop_environment, python

DECORD_VERSION, TORCHCODEC_VERSION = STAND_INS["decord"].version, STAND_INS["torchcodec"].version
PRELUDE = """
import importlib.metadata, importlib.util, sys, warnings

def is_ours(module):
    return "standins" in module.__file__

def failure_of(name):
    try:
        __import__(name)
    except Exception as error:
        return error
    raise AssertionError(f"{name} was imported")
"""
CANNOT_LOAD = 'from . import bridge\nraise OSError("libnvrtc.so.12: cannot open shared object file")'
WITHOUT_PYAV = 'sys.modules["av"] = None\n'


@pytest.fixture
def install(tmp_path):
    def install(package, version, source, **submodules):
        (tmp_path / package).mkdir()
        for name, text in {"__init__": source, "bridge": "", "_frame": "", **submodules}.items():
            (tmp_path / package / f"{name}.py").write_text(text)
        (information := tmp_path / f"{package}-{version}.dist-info").mkdir()
        (information / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")

    return install


@pytest.fixture
def check(tmp_path):
    def check(source, before="", **options):
        return python(PRELUDE + before + textwrap.dedent(source), cwd=tmp_path, **options)

    return check


def test_absent_libraries_exist_and_nothing_is_imported_to_say_so(check):
    check(f"""
        import npu_compat
        for name, version in (("torchcodec", {TORCHCODEC_VERSION!r}), ("decord", {DECORD_VERSION!r})):
            assert importlib.util.find_spec(name).origin and importlib.metadata.version(name) == version
            assert importlib.metadata.packages_distributions()[name] == [name]
        assert not {{"torch", "av", "numpy", "torchcodec", "decord"}} & set(sys.modules)
        import decord
        assert is_ours(decord) and importlib.util.find_spec("decord") is decord.__spec__ and "torch" not in sys.modules
        npu_compat.deactivate()
        assert isinstance(failure_of("decord"), ModuleNotFoundError)
    """)


def test_nothing_is_served_without_a_card(check):
    check("import npu_compat\nassert importlib.util.find_spec('decord') is None", env=laptop_environment())


def test_a_working_library_is_left_alone(install, check):
    install("decord", "0.5.0", "real = True")
    install("torchcodec", "0.2.1", "real = True", decoders="")
    check("""
        import npu_compat
        warnings.simplefilter("error")
        assert importlib.metadata.version("torchcodec") == "0.2.1" and "torchcodec" not in sys.modules
        import decord, torchcodec
        assert decord.real and torchcodec.real and type(decord.__loader__).__name__ == "SourceFileLoader"
        assert importlib.metadata.version("decord") == "0.5.0"
        npu_compat.deactivate()
        assert sys.modules["decord"] is decord and "av" not in sys.modules
    """)


@pytest.mark.parametrize("before", ["", 'failure_of("decord")\nassert "decord.bridge" in sys.modules\n'])
@pytest.mark.parametrize("statement", ["import decord", "import decord.bridge", "from decord.bridge import use_torch"])
def test_a_library_that_cannot_load_is_replaced_whole(statement, before, install, check):
    install("decord", "0.5.0", CANNOT_LOAD)
    done = check(
        f"""
        import npu_compat
        assert importlib.util.find_spec("decord")
        {statement}
        import decord
        assert all(is_ours(module) for name, module in sys.modules.items() if name.startswith("decord"))
        assert importlib.metadata.version("decord") == decord.__version__ == {DECORD_VERSION!r}
        """,
        before,
    )
    assert done.stderr.count("the installed decord cannot load (libnvrtc.so.12") == 1


@pytest.mark.parametrize(
    ("source", "decoders", "before"),
    [
        ("from . import _frame\nraise RuntimeError('Could not load libtorchcodec')", "", ""),
        ("", "raise OSError('undefined symbol')", ""),
        ("ffmpeg_major_version = None", "", "import torchcodec.decoders\n"),
    ],
)
def test_a_newer_torchcodec_that_cannot_decode_never_shows_its_version(source, decoders, before, install, check):
    install("torchcodec", "0.16.0", source, decoders=decoders)
    check(
        f"""
        import npu_compat
        assert importlib.metadata.version("torchcodec") == {TORCHCODEC_VERSION!r}
        from torchcodec.decoders import AudioDecoder, VideoDecoder
        assert is_ours(sys.modules["torchcodec._frame"])
        """,
        before,
    )


@pytest.mark.parametrize("moment", ["while the real library runs", "while the stand-in replaces it"])
def test_a_thread_that_imports_meanwhile_gets_the_stand_in(moment, install, check):
    install("decord", "0.5.0", "import __main__\n__main__.at('while the real library runs')\n" + CANNOT_LOAD)
    check(f"""
        import npu_compat, threading
        from concurrent.futures import ThreadPoolExecutor

        pool, other, has_arrived = ThreadPoolExecutor(1), [], threading.Event()

        def use():
            # The thread has arrived once it asks for the module's lock, or has its answer without waiting.
            sys.setprofile(lambda frame, *_: frame.f_code.co_name == "acquire" and has_arrived.set())
            try:
                import decord
                return decord.VideoReader
            finally:
                has_arrived.set()

        def at(moment):
            if moment == {moment!r} and not other:
                other.append(pool.submit(use))
                assert has_arrived.wait(60)

        def watch(event, arguments):
            if event == "exec" and arguments[0].co_filename.endswith("standins/decord/__init__.py"):
                at("while the stand-in replaces it")

        sys.addaudithook(watch)
        import decord
        assert is_ours(decord) and other[0].result() is decord.VideoReader
    """)


@pytest.mark.parametrize("before", ["", "import decord\n"])
def test_a_bare_folder_is_not_the_library(before, tmp_path, check):
    (tmp_path / "decord").mkdir()
    check("import npu_compat, decord\nassert is_ours(decord)", before)


def test_without_pyav_nothing_claims_to_exist_and_a_broken_install_names_the_extra(install, check):
    install("decord", "0.5.0", CANNOT_LOAD)
    check(
        """
        import npu_compat
        assert importlib.util.find_spec("torchcodec") is None
        assert not list(importlib.metadata.distributions(name="torchcodec"))
        assert isinstance(failure_of("torchcodec"), ModuleNotFoundError)
        error = failure_of("decord")
        assert isinstance(error, OSError) and "libnvrtc" in str(error) and "npu-compat[video]" in str(error)
        assert importlib.metadata.version("decord") == "0.5.0"
        """,
        WITHOUT_PYAV,
    )


def test_a_pyav_that_cannot_load_names_the_extra(install, check):
    install("av", "18.0.0", "raise ImportError('libavcodec is missing')")
    check("import npu_compat\nassert 'npu-compat[video]' in str(failure_of('decord'))")


def test_torchvision_gains_only_what_it_lacks(install, check):
    install("torchvision", "0.26.0", "from . import io", io="def read_video_timestamps(): return 'its own'")
    check("""
        import npu_compat, torchvision
        assert "av" not in sys.modules and torchvision.io.read_video_timestamps() == "its own"
        from torchvision.io import VideoReader
        from torchvision.io.video import read_video
        torchvision.set_video_backend("pyav")
        assert torchvision.get_video_backend() == "pyav" and not hasattr(torchvision.io, "write_video")
        npu_compat.deactivate()
        assert not hasattr(torchvision.io, "VideoReader") and "torchvision.io.video" not in sys.modules
    """)


@pytest.mark.parametrize(("before", "reason"), [("", "its own video readers"), (WITHOUT_PYAV, "npu-compat[video]")])
def test_torchvision_is_left_alone(before, reason, install, check):
    source = "from . import io\nset_video_backend = get_video_backend = print"
    install(
        "torchvision", "0.25.0", source, io="" if before else "VideoReader = read_video = read_video_timestamps = 1"
    )
    check(
        f"""
        import npu_compat, torchvision
        assert {reason!r} in npu_compat.status()["patches"]["torchvision-readers"]["reason"]
        assert "__getattr__" not in vars(torchvision.io)
        """,
        before,
    )
