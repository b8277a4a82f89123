"""For training with torch. `import frontier_opd` does not import this, or torch."""

from .training import collate, opd_loss

__all__ = ["collate", "opd_loss"]
