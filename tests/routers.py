class JobsRouter:
    """Keeps the app's tables in the `jobs` alias, and points reads at one that lacks them."""

    def db_for_read(self, model, **hints):
        return "default"

    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_sched" else "default"

    def allow_migrate(self, db, app_label, **hints):
        return (db == "jobs") == (app_label == "django_sched")
