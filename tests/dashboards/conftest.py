from tests.release.conftest import versions, workload

__all__ = ["versions", "workload"]
