"""What a run would be made from today. This needs JAX only if a traced file has changed, or a plug-in is used."""

from scaling.config import RunSpec
from scaling.data.store import TokenStore
from scaling.runs.provenance import TRAINING, Fingerprint
from scaling.runs.records import Record


def run_fingerprint(spec: RunSpec, store: TokenStore, description: Record) -> Fingerprint:
    def trace() -> str:
        from scaling.train.programs import digest_as_started

        return digest_as_started(spec, store, description)

    return Fingerprint({"the tokens": store.digest}, TRAINING, spec.parts, trace)
