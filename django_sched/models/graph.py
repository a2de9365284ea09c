from django_sched.models.dependency import downstream, upstream

__all__ = ["downstream", "upstream"]
