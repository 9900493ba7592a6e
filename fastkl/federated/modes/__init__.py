"""A class for each privacy mode, which holds all of that mode's clipping, noise and charging."""

from fastkl.federated.methods import FedSGD
from fastkl.federated.modes.base import NoPrivacy, PrivacyMode
from fastkl.federated.modes.client_level import PaperNoise, SharedNoise, TrustedServer
from fastkl.federated.modes.patient_level import PatientLevel
from fastkl.federated.modes.record_level import RecordLevel
from fastkl.federated.modes.shared_step import SharedPatientNoise, SharedRecordNoise
from fastkl.federated.protection import PaperPrivacy
from fastkl.federated.state import RunState

__all__ = ["PrivacyMode", "select_mode"]


def select_mode(state: RunState) -> PrivacyMode:
    """The mode that the run's settings ask for. It raises if they can't be made private."""
    privacy = state.settings.privacy
    if privacy is None:
        return NoPrivacy(state)
    if isinstance(privacy, PaperPrivacy):
        return PaperNoise(state, privacy)
    secure, patients = state.settings.secure, privacy.unit == "patient"
    if privacy.unit == "client":
        return (SharedNoise if secure else TrustedServer)(state, privacy)
    if secure and isinstance(state.settings.method, FedSGD):
        return (SharedPatientNoise if patients else SharedRecordNoise)(state, privacy)
    return (PatientLevel if patients else RecordLevel)(state, privacy)
