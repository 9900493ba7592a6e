"""Kills, stalls and cuts off the members of a study, at seeded points in its course.

The seed fixes each fault's kind, victim, step and length. Where in a step it falls is left to the
scheduler. `python -m tests.deployment.faults` runs every scenario, and prints what happened.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from fastkl.privacy import Ledger
from fastkl.training.folder import RunFolder
from tests.deployment import members, witness
from tests.deployment.members import HANG_SECONDS, SITES
from tests.network.support import Proxy

EVERYONE = "coordinator", *SITES
SILENCE = 2
KINDS = "kill", "kill", "stall", "cut", "freeze"
"""A cut connection tells both ends. A frozen one falls silent."""
EPSILON, DELTA = 8, 1e-5
# A batch of all a site's images makes one release for each upload.
_PRIVATE = {"privacy": "record", "epsilon": EPSILON, "delta": DELTA, "batch_size": 64}
SCENARIOS = {
    "private": {"method": "FedAvg", **_PRIVATE},
    "private-quorum": {"method": "FedAvg", "quorum": 2, **_PRIVATE},
    "secure": {"method": "FedAlign"},
    "quorum": {"method": "FedAvg", "quorum": 2},
    "relay": {"method": "RelayAdam"},
    # With 8 bits, a site that is killed loses the rounding error that it carried.
    "relay-32": {"method": "RelayAdam", "message_bits": 32},
    "corrected-quorum": {"method": "CorrectedAdam", "quorum": 2},
}
_STEPS_IN_AN_EPOCH = 4
_BROKEN_EVERY = 7
"""In the scenario "quorum", west's loss is NaN in every so many rounds."""


class Fault(NamedTuple):
    step: int
    kind: str
    victim: str
    delay: float
    """Seconds after that step, and after the fault before it."""
    length: float


def draw(count, steps, seed):
    """Every tenth stalls the coordinator, by turns for less than `silence` and for more."""
    rng = random.Random(seed)
    faults = [
        Fault(
            step,
            rng.choice(KINDS),
            rng.choice(EVERYONE),
            rng.uniform(0, 0.05),
            rng.choice((0.1, 0.5, 1.5 * SILENCE)),
        )
        for step in sorted(rng.choice(steps) for _ in range(count))
    ]
    for turn, place in enumerate(range(4, count, 10)):
        length = (1.5 if turn % 2 == 0 else 0.75) * SILENCE
        faults[place] = faults[place]._replace(kind="stall", victim="coordinator", length=length)
    return faults


class Study:
    """Restarts whoever it has killed, as a service manager would. Any other failure is an error."""

    def __init__(self, folder, settings, steps):
        self.folder, self.settings = folder, settings
        length = {"rounds": steps} if "Adam" not in settings["method"] else {}
        length = length or {"epochs": steps // _STEPS_IN_AN_EPOCH}
        members.write_sites(folder)
        waits = {"silence": SILENCE, "timeout": 30, "evaluations": steps // 2}
        address = members.init(folder, **settings, **length, **waits)
        self.proxies = {name: Proxy(address) for name in SITES}
        self.commands, self.recoveries = {}, {}
        self.landed, self.charged = collections.Counter(), collections.Counter()
        self.extra_serves = 0

    def run(self, faults):
        try:
            for name in EVERYONE:
                self.start(name)
            for fault in faults:
                self.wait(lambda fault=fault: self.step() >= fault.step or self.over())
                time.sleep(fault.delay)
                self.wait(lambda fault=fault: fault.victim not in self.recoveries)
                self.inflict(fault)
                self.check_ledgers()
            self.wait(lambda: self.over() and not self.recoveries)
            self.wait(self.all_finished)
        finally:
            for command in self.commands.values():
                command.kill()
            for proxy in self.proxies.values():
                proxy.close()
        self.check_ledgers()

    def start(self, name):
        options = [f"--address={self.proxies[name].address}"] if name in SITES else []
        broken = name == "west" and self.settings == SCENARIOS["quorum"]
        tap = functools.partial(_tap, self.folder, name, _BROKEN_EVERY if broken else None)
        self.commands[name] = members.start(self.folder, name, *options, prepare=tap)

    def result(self, name):
        return RunFolder(self.folder / "runs" / name)

    def step(self):
        lines = self.result("coordinator").metrics()
        return lines[-1]["step"] if lines else 0

    def over(self):
        return self.commands["coordinator"].process.exitcode == 0

    def all_finished(self):
        """A site that was away at the end is served again, as the coordinator advises."""
        named = self.result("coordinator").read("result.json")["unconfirmed"]
        if self.over() and not all(self.result(name).finished for name in named):
            self.extra_serves += 1
            self.start("coordinator")
        return all(command.process.exitcode == 0 for command in self.commands.values())

    def wait(self, condition):
        deadline, step = time.monotonic() + HANG_SECONDS, self.step()
        while not condition():
            for name, (due, recover) in list(self.recoveries.items()):
                if time.monotonic() >= due:
                    del self.recoveries[name]
                    recover()
            for name, command in self.commands.items():
                assert name in self.recoveries or not command.process.exitcode, self.logs()
            if step != (step := self.step()):
                deadline = time.monotonic() + HANG_SECONDS
            assert time.monotonic() < deadline, f"it hangs at step {step}\n{self.logs()}"
            time.sleep(0.01)

    def inflict(self, fault):
        command, due = self.commands[fault.victim], time.monotonic() + fault.length
        if command.process.exitcode is not None:
            return
        with command.log.open("a") as log:
            print(time.strftime("%X"), fault, file=log)
        if fault.kind == "kill":
            command.kill()
            self.recoveries[fault.victim] = due, lambda: self.start(fault.victim)
        elif fault.kind == "stall":
            os.kill(command.process.pid, signal.SIGSTOP)
            self.recoveries[fault.victim] = due, lambda: _resume(command.process)
        else:
            for name in SITES if fault.victim == "coordinator" else [fault.victim]:
                getattr(self.proxies[name], fault.kind)()
        long = "long " * (fault.kind == "stall" and fault.length > SILENCE)
        self.landed[long + fault.kind, "site" if fault.victim in SITES else "coordinator"] += 1

    def check_ledgers(self):
        """A ledger never shrinks, and holds at least the uploads that have left the site."""
        for name in SITES if "privacy" in self.settings else ():
            uploads, ledger = self.uploads(name), self.ledger(name)
            charged = ledger.releases if ledger else 0
            assert charged >= max(uploads, self.charged[name]), f"{name} was refunded"
            self.charged[name] = charged

    def uploads(self, name):
        """How many different ones. To send the same noised vector again reveals nothing."""
        file = self.folder / f"{name}.uploads"
        return len(set(file.read_text().split("\n")[:-1])) if file.exists() else 0

    def ledger(self, name):
        files = list(self.result(name).checkpoints.glob("client-*/ledger.pt"))
        return Ledger(None, DELTA, file=files[0]) if files else None

    def logs(self):
        tails = (command.log.read_text().splitlines()[-25:] for command in self.commands.values())
        return "\n\n".join(map("\n".join, tails))


def _tap(folder, name, broken_every):
    members.note_uploads(folder / f"{name}.uploads")
    witness.watch(folder, name, broken_every)


def _resume(process):
    if process.exitcode is None:
        os.kill(process.pid, signal.SIGCONT)


def survive(folder, scenario, faults, steps):
    """Returns what happened. It fails on a hang, an error, a refund, other models or records."""
    study = Study(folder, SCENARIOS[scenario], steps)
    study.run(faults)
    central = study.result("coordinator")
    for name in SITES:
        assert members.same_weights(central.path, study.result(name).path), name
    found = {
        "faults": study.landed.total(),
        "kinds": {" of ".join(key): count for key, count in sorted(study.landed.items())},
        "steps": study.step(),
        "extra_serves": study.extra_serves,
        "scored": sum(map(bool, central.read("result.json")["clients"])),
        "record": witness.check_record(folder, SITES),
    }
    if "privacy" in study.settings:
        found["uploads"] = [study.uploads(name) for name in SITES]
        found["charged"] = [study.charged[name] for name in SITES]
        found["epsilon"] = max(study.ledger(name).epsilon for name in SITES)
        assert min(found["uploads"]) > 0
        assert found["epsilon"] <= EPSILON
    else:
        assert found["steps"] == steps
    return found


def equals_the_unbroken_run(folder, scenario, steps):
    Study(unbroken := folder / "unbroken", SCENARIOS[scenario], steps).run([])
    return members.same_weights(*(each / "runs" / "coordinator" for each in (folder, unbroken)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first step with faults")
    parser.add_argument("--last", type=int, default=150, help="the last one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, help="keeps the studies' folders")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        out = options.out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_STATE_HOME"] = str(out.resolve() / "state")
        for scenario in options.scenarios:
            for seed in options.seeds:
                faults = draw(options.faults, range(options.first, options.last + 1), seed)
                folder = out / f"{scenario}-{seed}"
                found = survive(folder, scenario, faults, options.steps)
                if scenario in ("secure", "relay-32"):
                    found["unchanged"] = equals_the_unbroken_run(folder, scenario, options.steps)
                print(scenario, seed, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
