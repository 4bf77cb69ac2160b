"""Two tables of edits between two builds: those that are noticed, and those that raise no alarm."""

import re

import pytest

from tests.builder.change.scripts import build, write

MAIN = """
if __name__ == "__main__":
    fc.build(job, "cache", inputs=range(6), workers=1)
"""
JOB = "\ndef job(n):\n    called(n)\n    return {{'x': {}}}\n"


def job(before, expression, after=""):
    return before + JOB.format(expression) + after


def helper(source, expression="helpers.scale(n)", importing="import helpers"):
    return job(importing, expression, f"# FILE helpers.py\n{source}\n")


# For each: the project, and the words in which the refusal must name the change. Code is refused with no call.
CODE = {
    "the job": (job("", "n + «1|2»"), "code has changed (job"),
    "one of two lambdas on a line": (
        "A, B = (lambda x: x + 1), (lambda x: x * «2|3»)" + job("", "B(n)"),
        "code has changed (B",
    ),
    "a constant": (job("SIZE = «4|8»", "n < SIZE + 100"), "SIZE: 4 → 8"),
    "a constant made of another": (job("UNIT = «2|3»\nSIZE = 10 * UNIT", "SIZE"), "SIZE: 20 → 30"),
    "a regular expression": (job("import re\nP = re.compile(r'\\«w|d»+')", "P.findall('a1')"), "P"),
    "a prompt with an accent": (job("PROMPT = 'Résum«é|e»:\\n'", "PROMPT"), "PROMPT"),
    "a helper by attribute": (helper("def scale(x): return x * «1|2»"), "helpers.scale"),
    "a helper by name": (
        helper("def scale(x): return x * «1|2»", "s(n)", "from helpers import scale as s"),
        "helpers.scale",
    ),
    "a helper's helper": (helper("def inner(x): return x * «1|2»\ndef scale(x): return inner(x)"), "helpers.inner"),
    "a helper's constant": (helper("K = «1|2»", "K", "from helpers import *"), "helpers.K: 1 → 2"),
    "a default": (helper("def scale(x, k=«1|2»): return x * k"), "helpers.scale"),
    "an import inside a function": (
        "def job(n):\n    from pkg.inner import scale\n    return {'x': scale(n)}\n# FILE pkg/__init__.py\n"
        "# FILE pkg/inner.py\ndef scale(x):\n    from . import deep\n    return deep.twice(x)\n"
        "# FILE pkg/deep.py\ndef twice(x): return x * «2|3»\n",
        "pkg.deep.twice",
    ),
    "a base class's method": (
        helper(
            "class Base:\n    def k(self): return «1|2»\nclass Scale(Base):\n    def of(self, x): return x * self.k()",
            "helpers.Scale().of(n)",
        ),
        "helpers.Base.k",
    ),
    "a property of a global object": (
        helper("class Scale:\n    @property\n    def k(self): return «1|2»\nscale = Scale()", "helpers.scale.k"),
        "helpers.Scale.k",
    ),
    "a class's constant": (job("class CFG:\n    size = «4|8»", "CFG.size"), "CFG.size: 4 → 8"),
    "a decorator": (
        helper(
            "import functools\ndef twice(f):\n    @functools.wraps(f)\n"
            "    def wrapper(x): return «2|3» * f(x)\n    return wrapper\n@twice\ndef scale(x): return x"
        ),
        "helpers.wrapper",
    ),
    "under a library's decorator": (
        helper("import functools\n@functools.lru_cache(None)\ndef scale(x): return x * «1|2»"),
        "helpers.scale",
    ),
    "a function in a registry": (
        helper("def a(x): return x * «1|2»\nALL = {'my a': a}", "helpers.ALL[f'my {\"a\"}'](n)"),
        "helpers.a",
    ),
    "a method chosen by name": (
        job("class Ops:\n    def op_0(self): return «1|2»", "getattr(Ops(), f'op_{n * 0}')()"),
        "Ops.op_0",
    ),
    "what Hydra is to make": (
        "import pydoc\n@dataclass\nclass job(fc.Job):\n"
        "    cfg: dict = field(default_factory=lambda: {'ops': [{'_target_': 'ops.scale'}]})\n"
        "    def compute(self, n): return {'x': pydoc.locate(self.cfg['ops'][0]['_target_'])(n)}\n"
        "# FILE ops.py\ndef scale(x): return x * «1|2»\n",
        "ops.scale",
    ),
    "a Job's own helper": (
        "class job(fc.Job):\n    def k(self): return «1|2»\n    def compute(self, n): return {'x': n * self.k()}\n",
        "job.k",
    ),
    "an object that setup makes": (
        "import helpers\nclass job(fc.Job):\n    def setup(self): self.model = helpers.Model()\n"
        "    def compute(self, n): return {'x': self.model(n)}\n"
        "# FILE helpers.py\nclass Model:\n    def __call__(self, x): return x * «1|2»\n",
        "helpers.Model.__call__",
    ),
    "an object as the version": (
        "import helpers\nclass Builder:\n    def get_targets(self, n): return helpers.cost(n)\nclass job(fc.Job):\n"
        "    def features(self):\n        builder = Builder()\n"
        "        return {'x': fc.feature(lambda n: builder.get_targets(n), version=builder)}\n"
        "# FILE helpers.py\ndef cost(x): return «1|2»\n",
        "helpers.cost",
    ),
    "what a subclass adds to a version": (
        "class Base(fc.Job):\n    version = 1\n    def compute(self, n): return {'x': self.k()}\n"
        "class job(Base):\n    def k(self): return «1|2»\n",
        "job.k",
    ),
}
CIRCUMSTANCES = {
    "a model's name": (job("MODEL = 'org/«base|large»'", "MODEL"), "MODEL changed"),
    "an argument": (
        job(
            "import argparse\np = argparse.ArgumentParser()\np.add_argument('--size', type=int)\n"
            "args = p.parse_args(['--size', '«4|8»'])",
            "np.zeros(args.size)",
            MAIN,
        ),
        "args.size: 4 → 8",
    ),
    "a global set under the guard": (job("", "n * K", MAIN.replace("    fc.", "    K = «1|2»\n    fc.")), "K: 1 → 2"),
    "a global set in a try": (job("try:\n    K = «1|2»\nexcept ImportError:\n    pass", "n * K"), "K: 1 → 2"),
    "an updated dict": (job("C = {'k': 1}\nC.update(k=«1|2»)", "n * C['k']"), "C['k']: 1 → 2"),
    "a configuration passed whole": (
        job("import types\ncfg = types.SimpleNamespace(k=«1|2»)\ndef scale(x, c): return x * c.k", "scale(n, cfg)"),
        "cfg.k: 1 → 2",
    ),
    "a closure": ("def make(k):\n    return lambda n: {'x': n * k}\njob = make(«1|2»)\n", "k: 1 → 2"),
    "an import line": (job("from os.path import «basename|dirname» as part", "part('a/b')"), "part changed"),
    "weights": (job("W = np.load('w.npy') if 0 else np.full(1000, float(«1|2»))", "W.sum() * n"), "W changed"),
    "a file that setup reads": (
        "class job(fc.Job):\n    def setup(self): self.k = int(open('k.txt').read())\n"
        "    def compute(self, n): return {'x': n * self.k}\n# FILE k.txt\n«1|2»",
        "the file 'k.txt' changed",
    ),
    "a list of files with one put in": (
        job(
            "class Folder:\n    def __init__(self, names): self.files = sorted(names)\n"
            "    def __getitem__(self, i): return self.files[i]\nfolder = Folder('abcdefg«|0»')",
            "folder[n]",
        ),
        "folder.files changed",
    ),
    "a file in a list of them": (
        job("FILES = [(f'{k}.dat', k) for k in range(2)]", "open(FILES[n % 2][0]).read()")
        + "# FILE 0.dat\na\n# FILE 1.dat\n«b|c»",
        "the files in FILES changed",
    ),
    "a limit that only the longest input reaches": (
        job("MOST = int('«100|50»')", "len(n[:MOST])", MAIN.replace("range(6)", "[*'ab', 'c' * 80, *'defghijkl']")),
        "MOST: 100 → 50",
    ),
    "a column of a table": (
        job("import pandas as pd\ndf = pd.DataFrame({'y': [«1|2»] * 6, 'z': 0})", "int(df.loc[n, 'y'])"),
        "df['y'] changed",
    ),
    "a generator's stride": (
        "HOP = int('«2|3»')\ndef job(n):\n    for at in range(0, 6, HOP):\n"
        "        yield fc.Sample(f'{n}-{at}', {'x': at})\n",
        "which samples it gives",
    ),
    "a generator's tags": (
        "TAG = str(«1|2»)\ndef job(n):\n    yield fc.Sample(str(n), {}, {'t': 'a' + TAG})\n",
        "its tags.t",
    ),
    "a threshold that only skips show": (
        "LEAST = int('«3|0»')\nclass job(fc.Job):\n    def compute(self, n):\n"
        "        if n < LEAST: raise fc.Skip('low')\n        return {'x': n}\n",
        "whether it is skipped",
    ),
    "the shape of a random field": (job("SIZE = int('«4|8»')", "np.random.rand(SIZE)"), "x's shape"),
    "a steady field beside a random one": (
        "K = int('«1|2»')\ndef job(n):\n    return {'noise': np.random.rand(3), 'x': (n + 1) * K}\n",
        "differ in: x",
    ),
    "a method that only a library calls": (
        job(
            "import json\nclass Sink:\n    def hook(self, pairs): return «1|2»\nHOOK = 'ho' + 'ok'\n"
            "import operator\nsink = Sink()",
            "operator.methodcaller(HOOK, n)(sink)",
        ),
        "Sink.hook changed",
    ),
    "a library's version": (
        job("import sys\nsys.path.insert(0, 'site-packages')\nimport lib", "lib.scale(n)")
        + "# FILE site-packages/lib/__init__.py\ndef scale(x): return x * «1|2»\n"
        + "# FILE site-packages/lib-1.0.dist-info/RECORD\nlib/__init__.py,sha256=«a|b»,1\n",
        "lib changed",
    ),
}


@pytest.mark.parametrize(("text", "words"), [*CODE.values(), *CIRCUMSTANCES.values()], ids=[*CODE, *CIRCUMSTANCES])
def test_noticed(project, text, words):
    write(project, text, 0)
    build(project)
    project.calls()
    before = project.files()
    write(project, text, 1)
    said = build(project, status=1)
    assert words in said and "--rebuild" in said and not re.search("[0-9a-f]{16}", said)
    assert project.files() == before
    is_code = (text, words) in CODE.values()
    assert ("featcache check" in said) == is_code
    assert len(project.lines()) <= (0 if is_code else 8)


# No call of the job at all.
UNSEEN = {
    "nothing": job(
        "import logging, random, threading\nlog = logging.getLogger()\nlock = threading.Lock()",
        "[n, log.name][0] + lock.locked()",
    ),
    "comments, layout and docstrings": helper(
        'def scale(x«|: int»):«|\n    """Twice."""\n    # why»\n    return «x * 2|(x *\n 2)»'
    ),
    "an unrelated function": helper("def scale(x): return x\ndef other(): return «1|2»«|\ndef new(): pass»"),
    "the other lambda on a line": "A, B = (lambda x: x + «1|2»), (lambda x: np.abs(x))" + job("", "B(n)"),
    "an unrelated constant": helper("K, LR = 2, «0.1|0.2»\ndef scale(x): return x * K"),
    "an unrelated argument": job("import argparse\nargs = argparse.Namespace(size=4, lr=«0.1|0.2»)", "args.size"),
    "an unrelated key": job("C = {'k': 2, 'lr': «0.1|0.2»}", "C['k']"),
    "an unrelated attribute of a class": job("class CFG:\n    size = 4\n    lr = «0.1|0.2»", "CFG.size"),
    "a new method": job("class Scale:\n    def of(self, x): return x«|\n    def plot(self): pass»", "Scale().of(n)"),
    "a Job's unused method": "class job(fc.Job):\n    def plot(self): return «1|2»\n"
    "    def compute(self, n):\n        called(n)\n        return {'x': n}\n",
    "a local with a global's name": "data = «1|2»\ndef job(n):\n    called(n)\n"
    "    data = np.ones(2).data\n    return {'x': len(data)}\n",
    "a helper that moved": job(
        "from «old|new» import scale",
        "scale(n)",
        "# FILE old.py\ndef scale(x): return x\n# FILE new.py\ndef scale(x): return x\n",
    ),
    "code under a version": helper("K = «1|2»\ndef scale(x): return x * K«| + 1»", importing="import helpers").replace(
        "# FILE", "job.version = 1\n# FILE"
    ),
    "a package whose path is no text": job(
        "import psutil, pathlib\npsutil.__path__[:] = map(pathlib.Path, psutil.__path__)", "psutil.POSIX"
    ),
    "a credential": job(
        "API_KEY = '«first|second»'\nHEADERS = {'Authorization': 'Bearer «a|b»'}", "len(API_KEY) * len(HEADERS) * 0"
    ),
    "a URL's login": job("URL = 'https://me:«a|b»@host/data?X-Amz-Signature=«1|2»'", "URL[:5]"),
    "the environment": job("os.environ['NOISE'] = '«1|2»'\nENV = dict(os.environ)", "len(os.environ) * len(ENV) * 0"),
    "a set": job("NAMES = {f'name{k}' for k in range(500)}\nFEW = set('abcdef')", "len(NAMES) + len(FEW)"),
    "an unseeded generator": job("rng = np.random.default_rng()", "rng.random()"),
    "a cache that the caller has read": job(
        "if __name__ == '__main__':\n"
        "    fc.build(lambda n: {'y': n}, 'first', inputs=range(6), workers=1)\n"
        "    first = fc.open('first')\n    «pass|first[0], first.tags, first['1']»",
        "first[n]['y']",
        MAIN,
    ),
    "a filled lru_cache": job(
        "import functools\n@functools.lru_cache(None)\ndef scale(x): return x\n«|scale(1)»", "scale(n)"
    ),
    "a log that the job writes": "LOG = 'calls.log'\ndef job(n):\n    called(n)\n"
    "    open(LOG, 'a').write('x')\n    return {'x': n}\n# FILE calls.log\n«a|bb»",
}
# A probe finds no difference, or can tell nothing. The build says what changed, and goes on.
PROBED = {
    "a rank": (job("RANK = int('«0|1»')", "n + 0 * RANK"), "No difference on 4 samples"),
    "a new column": (
        job("import pandas as pd\ndf = pd.DataFrame({'y': range(6)«|, 'fold': 0»})", "int(df.loc[n, 'y'])"),
        "though the stored samples were computed under other circumstances (df's columns changed)",
    ),
    "an unused part of an object that the job is bound to": (
        job("import functools, types", "cfg.k").replace("(n):", "(n, cfg):")
        + "job = functools.partial(job, cfg=types.SimpleNamespace(k=2, lr=«0.1|0.2»))",
        "though the stored samples were computed under other circumstances (cfg.lr: 0.1 → 0.2)",
    ),
    "a clock": (job("START = time.time()", "n + 0 * START"), "START"),
    "a device, with its rounding": (
        job("DEVICE = '«cpu|cuda:0»'", "np.float32(n + 1) * (1 + 0.001 * (DEVICE != 'cpu'))"),
        "No difference",
    ),
    "rounding": (job("NOISE = float('«0|1e-7»')", "(n + 1.0) * (1 + NOISE)"), "No difference"),
    "a memo": (job("MEMO = {}\n«|MEMO[3] = 3»", "MEMO.get(n, n)"), "MEMO changed"),
    "a mount point": (
        job("ROOT = os.path.abspath('«a|b»')", "f'{ROOT}/{n}.png'", "# FILE a/x\n# FILE b/x\n"),
        "No difference",
    ),
    "an edited method that nothing calls": (
        job("class Scale:\n    def of(self, x): return x\n    def plot(self): return «1|2»", "Scale().of(n)"),
        "No difference",
    ),
    "a random job": (job("START = time.time()", "np.random.rand(2) + 0 * START"), "may differ each time"),
    "a job that draws from a seeded generator": (
        job("START = time.time()\nrng = np.random.default_rng(0)", "rng.random() + 0 * START"),
        "may differ each time",
    ),
    "a process id": (job("START = time.time()", "os.getpid() + 0 * START"), "may differ each time"),
    "a probe that fails": (job("BROKEN = bool('«|yes»')", "1 / (not BROKEN)"), "the probe failed (ZeroDivisionError"),
    "a probe that crashes": (job("BROKEN = bool('«|yes»')", "BROKEN and os._exit(1)"), "the probe failed"),
    "batches padded to their longest": (
        "START = time.time()\nclass job(fc.Job):\n    batch_size = 6\n"
        "    def compute_batch(self, items):\n        called(START > 0)\n"
        "        return [{'x': np.zeros(max(items))} for _ in items]\n",
        "START",
    ),
}


def goes_on(project, text):
    write(project, text, 0)
    build(project)
    before = project.contents()
    project.calls()
    write(project, text, 1)
    said = build(project)
    assert project.contents() == before and " 0 to do" in said and "could not be followed" not in said
    return said


@pytest.mark.parametrize("text", UNSEEN.values(), ids=list(UNSEEN))
def test_no_alarm_and_no_call(project, text):
    said = goes_on(project, text)
    assert not project.lines() and "Warning" not in said and "Probing" not in said


@pytest.mark.parametrize(("text", "words"), PROBED.values(), ids=list(PROBED))
def test_no_alarm_after_a_probe(project, text, words):
    said = goes_on(project, text)
    assert words in said and "Probing" in said and 0 < len(project.lines()) <= 8
