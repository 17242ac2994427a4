"""The name under which `reprotrack push` imports these."""

from reprotrack.audit.parent_run import complete_audit, postponed_audits

__all__ = ["complete_audit", "postponed_audits"]
