"""The folders of two studies across institutions, which were stopped halfway.

No private key is kept, and the certificates that are kept will expire. So a test signs them again,
with new keys and dates. Their names, serial numbers and uses stay, and so does the network's id.
"""

import datetime
import multiprocessing.connection
import os
import shutil

import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fastkl.deployment import coordinator, site
from fastkl.deployment.enrolment import Enrolment
from fastkl.network import load_member
from fastkl.training.folder import RunFolder
from tests.comm.ranks import CONTEXT
from tests.deployment import members
from tests.network.support import free_port

SITES = "north", "east"
EVERYONE = "coordinator", *SITES
SHARED = {"size": 2, "model": "tests.release.saved:tiny", "evaluations": 2}
STUDIES = {
    "private-study": {
        "method": "FedAlign", "rounds": 4, "batch_size": 99, "privacy": "record", "epsilon": 50,
    },
    "gossip-study": {"method": "RelayAdam", "epochs": 2, "batch_size": 4, "message_bits": 32},
}  # fmt: skip


def write(name, folder):
    """`runs` holds each member's interrupted run, and `unbroken` how it should end."""
    members.write_sites(folder, SITES)
    members.init(folder, SITES, **SHARED, **STUDIES[name])
    twin = shutil.copytree(folder, folder.with_name("twin"))
    members.run_study(twin, SITES, prepare=members.seed_the_noise)
    (twin / "runs").rename(folder / "unbroken")
    shutil.rmtree(twin)

    stopping = "coordinator" if "rounds" in STUDIES[name] else "north"
    processes = [
        CONTEXT.Process(target=_until_halfway, args=(folder, member, member == stopping))
        for member in EVERYONE
    ]
    for process in processes:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in processes])
    for process in processes:
        process.kill()
        process.join()
    assert processes[EVERYONE.index(stopping)].exitcode == 0
    shutil.rmtree(folder / "hospitals")
    for file in (*folder.rglob("key.pem"), *folder.glob("*.log")):
        file.unlink()


def resume(folder):
    members.write_sites(folder, SITES)
    sign_again(folder / "net")
    address = f"--address=127.0.0.1:{free_port()}"
    members.finish(
        [members.start(folder, name, address, prepare=members.seed_the_noise) for name in EVERYONE]
    )


def _until_halfway(folder, name, stops):
    def watch(done, steps, line):
        # A site reports a step before it saves it, so it must get past that step.
        if stops and (done > steps / 2 or (name == "coordinator" and done == steps / 2)):
            os._exit(0)

    torch.set_num_threads(1)
    members.seed_the_noise()
    enrolment = Enrolment.of(load_member(folder / "net" / name))
    run = RunFolder(folder / "runs" / name)
    if name == "coordinator":
        coordinator.serve(enrolment, run, watch, lambda _: None)
    else:
        site.join(enrolment, folder / "hospitals" / name, run, watch)


def sign_again(net):
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("authority", *EVERYONE)}
    signer, pem, now = keys["authority"], serialization.Encoding.PEM, datetime.datetime.now()
    for name, key in keys.items():
        old = x509.load_pem_x509_certificate((net / name / "certificate.pem").read_bytes())
        dates = now - datetime.timedelta(days=2), now + datetime.timedelta(days=2)
        new = x509.CertificateBuilder(
            old.issuer, old.subject, key.public_key(), old.serial_number, *dates
        )
        of_the_keys = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        )
        for extension in old.extensions:
            value = next((each for each in of_the_keys if each.oid == extension.oid), None)
            new = new.add_extension(value or extension.value, extension.critical)
        certificate = new.sign(signer, hashes.SHA256()).public_bytes(pem)
        (net / name / "certificate.pem").write_bytes(certificate)
        (file := net / name / "key.pem").touch(0o600)
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        file.write_bytes(key.private_bytes(pem, *plain))
        if name != "authority":
            shutil.copy(net / "authority" / "certificate.pem", net / name / "authority.pem")
