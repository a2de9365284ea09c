import datetime

import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import django_sched.models.database
import django_sched.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Command",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("task_id", models.BigIntegerField(null=True)),
                ("run_id", models.BigIntegerField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Task",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        max_length=200,
                        unique=True,
                        validators=[django.core.validators.ProhibitNullCharactersValidator()],
                        verbose_name="name",
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True,
                        validators=[django.core.validators.ProhibitNullCharactersValidator()],
                        verbose_name="description",
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        help_text="A function, such as shop.jobs.extract, or a command, such as manage:clearsessions.",
                        max_length=300,
                        verbose_name="action",
                    ),
                ),
                (
                    "args",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text='A JSON list, such as ["eu", 10].',
                        verbose_name="arguments",
                    ),
                ),
                (
                    "kwargs",
                    models.JSONField(
                        blank=True,
                        default=dict,
                        help_text='A JSON object, such as {"region": "eu"}.',
                        verbose_name="keyword arguments",
                    ),
                ),
                (
                    "schedule",
                    models.CharField(
                        help_text="Cron (0 2 * * *), @daily, @every 10m, @at 2030-03-01 09:00, @after or @manual.",
                        max_length=500,
                        verbose_name="schedule",
                    ),
                ),
                (
                    "timezone",
                    models.CharField(
                        blank=True,
                        help_text="Blank means the site's time zone.",
                        max_length=100,
                        verbose_name="time zone",
                    ),
                ),
                ("enabled", models.BooleanField(default=True, verbose_name="enabled")),
                (
                    "once",
                    models.BooleanField(
                        default=False,
                        help_text="Try at each occurrence until one run completes, then stop.",
                        verbose_name="once",
                    ),
                ),
                (
                    "timeout",
                    django_sched.models.fields.TextDurationField(
                        blank=True,
                        help_text="Stop the job after this long, such as 90s or 20m.",
                        null=True,
                        verbose_name="timeout",
                    ),
                ),
                (
                    "on_timeout",
                    models.CharField(
                        blank=True,
                        help_text="A function to call after a timeout. It is given the run if it takes an argument.",
                        max_length=300,
                        verbose_name="on timeout",
                    ),
                ),
                (
                    "overlap",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("skip", "Skip the new run"),
                            ("queue", "Let one run wait its turn"),
                            ("allow", "Run both at once"),
                            ("replace", "Cancel the earlier run"),
                        ],
                        error_messages={
                            "invalid_choice": "%(value)r is not one of: skip, queue, allow, replace."
                        },
                        help_text="By default the new run is skipped; for an @after task, one waits its turn.",
                        max_length=10,
                        verbose_name="if an earlier run has not ended",
                    ),
                ),
                (
                    "catch_up",
                    models.CharField(
                        choices=[
                            ("latest", "Run the latest"),
                            ("skip", "Skip them"),
                            ("all", "Run them all, oldest first"),
                        ],
                        default="latest",
                        error_messages={"invalid_choice": "%(value)r is not one of: latest, skip, all."},
                        max_length=10,
                        verbose_name="occurrences missed while nothing was scheduling",
                    ),
                ),
                (
                    "catch_up_window",
                    django_sched.models.fields.TextDurationField(
                        blank=True,
                        help_text="Such as 6h. Blank means any age.",
                        null=True,
                        verbose_name="catch up no further than",
                    ),
                ),
                (
                    "retries",
                    models.PositiveIntegerField(
                        default=0,
                        validators=[django.core.validators.MaxValueValidator(1000)],
                        verbose_name="retries",
                    ),
                ),
                (
                    "retry_delay",
                    django_sched.models.fields.TextDurationField(
                        default=datetime.timedelta(seconds=10),
                        help_text="The wait before the first retry. It doubles for each one after.",
                        verbose_name="retry delay",
                    ),
                ),
                (
                    "priority",
                    models.IntegerField(
                        default=0,
                        help_text="When workers are short, higher numbers start first.",
                        verbose_name="priority",
                    ),
                ),
                (
                    "group",
                    models.CharField(
                        blank=True,
                        help_text="The GROUP_LIMITS setting can cap how many of a group run at once.",
                        max_length=100,
                        validators=[django.core.validators.ProhibitNullCharactersValidator()],
                        verbose_name="group",
                    ),
                ),
                (
                    "jitter",
                    django_sched.models.fields.TextDurationField(
                        blank=True,
                        help_text="Delay each start by up to this long.",
                        null=True,
                        verbose_name="jitter",
                    ),
                ),
                (
                    "starts_at",
                    django_sched.models.fields.InstantField(blank=True, null=True, verbose_name="starts at"),
                ),
                (
                    "ends_at",
                    django_sched.models.fields.InstantField(blank=True, null=True, verbose_name="ends at"),
                ),
                (
                    "executor",
                    models.CharField(
                        blank=True,
                        help_text="An entry of the EXECUTORS setting. Blank means the scheduler's own workers.",
                        max_length=100,
                        verbose_name="executor",
                    ),
                ),
                (
                    "alert_emails",
                    models.CharField(
                        blank=True,
                        help_text="Who is told of failures, separated by commas. Blank means the site's ADMINS.",
                        max_length=1000,
                        verbose_name="alert addresses",
                    ),
                ),
                (
                    "restarted_at",
                    django_sched.models.fields.InstantField(
                        default=django_sched.models.database.utcnow,
                        editable=False,
                        verbose_name="schedule counted from",
                    ),
                ),
            ],
            options={
                "verbose_name": "task",
                "verbose_name_plural": "tasks",
                "permissions": [("run_task", "Can run task"), ("pause_task", "Can pause and resume task")],
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("name", models.CharField(max_length=20, primary_key=True, serialize=False)),
                ("holder", models.CharField(blank=True, max_length=100)),
                ("expires", models.FloatField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Release",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("sound", models.BooleanField()),
                ("stored", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Cursor",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="cursor",
                        serialize=False,
                        to="django_sched.task",
                    ),
                ),
                ("schedule", models.CharField(max_length=500)),
                ("timezone", models.CharField(max_length=100)),
                ("enabled", models.BooleanField()),
                ("once", models.BooleanField()),
                ("starts_at", django_sched.models.fields.InstantField(null=True)),
                ("ends_at", django_sched.models.fields.InstantField(null=True)),
                ("restarted_at", django_sched.models.fields.InstantField()),
                ("next_at", django_sched.models.fields.InstantField(db_index=True, null=True)),
                ("last_at", django_sched.models.fields.InstantField(null=True)),
                ("done", models.BooleanField(default=False)),
                ("problem", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Declaration",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="declaration",
                        serialize=False,
                        to="django_sched.task",
                        verbose_name="task",
                    ),
                ),
                ("module", models.CharField(max_length=300, verbose_name="declared in")),
                ("defaults", models.JSONField(verbose_name="values in the code")),
                ("retired", models.BooleanField(default=False, verbose_name="retired")),
                ("paused_by_retirement", models.BooleanField(default=False)),
            ],
            options={
                "verbose_name": "declaration",
                "verbose_name_plural": "declarations",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                (
                    "id",
                    models.CharField(max_length=100, primary_key=True, serialize=False, verbose_name="name"),
                ),
                ("remote", models.BooleanField(default=False)),
                ("started_at", django_sched.models.fields.InstantField(verbose_name="started at")),
                ("seen", models.FloatField()),
                ("stopping", models.BooleanField(default=False, verbose_name="stopping")),
                ("workers", models.PositiveIntegerField(default=0, verbose_name="workers")),
                ("busy", models.PositiveIntegerField(default=0, verbose_name="busy workers")),
                ("backlog", models.PositiveIntegerField(default=0, verbose_name="backlog")),
                (
                    "release",
                    models.ForeignKey(
                        db_constraint=False,
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_sched.release",
                    ),
                ),
            ],
            options={
                "verbose_name": "scheduler",
                "verbose_name_plural": "schedulers",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(choices=[("failed", "Failed"), ("stuck", "Stuck")], max_length=10)),
                ("text", models.TextField()),
                ("ongoing", models.BooleanField(default=True, null=True)),
                ("mailed", models.BooleanField(default=False)),
                ("claim", models.CharField(blank=True, max_length=32)),
                ("claimed_until", models.FloatField(default=0)),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_sched.task",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("task", "kind", "ongoing"), name="sched_alert_once")
                ],
            },
        ),
        migrations.CreateModel(
            name="Dependency",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "delay",
                    django_sched.models.fields.TextDurationField(
                        blank=True,
                        help_text="Blank means 1 minute, or no limit for an @after task.",
                        null=True,
                        verbose_name="give up waiting after",
                    ),
                ),
                (
                    "on_failure",
                    models.CharField(
                        choices=[("stop", "fail this task too"), ("skip", "run anyway")],
                        default="stop",
                        error_messages={"invalid_choice": "%(value)r is not one of: stop, skip."},
                        max_length=10,
                        verbose_name="if it fails",
                    ),
                ),
                (
                    "prerequisite",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="dependents",
                        to="django_sched.task",
                        verbose_name="prerequisite",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="dependencies",
                        to="django_sched.task",
                        verbose_name="task",
                    ),
                ),
            ],
            options={
                "verbose_name": "prerequisite",
                "verbose_name_plural": "prerequisites",
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(fields=("task", "prerequisite"), name="sched_edge_unique")
                ],
            },
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "scheduled_for",
                    django_sched.models.fields.InstantField(db_index=True, verbose_name="scheduled for"),
                ),
                ("attempt", models.PositiveIntegerField(default=1, verbose_name="attempt")),
                (
                    "trigger",
                    models.CharField(
                        choices=[
                            ("schedule", "Schedule"),
                            ("catch_up", "Catch-up"),
                            ("after", "Prerequisites"),
                            ("manual", "Manual"),
                            ("backfill", "Backfill"),
                        ],
                        default="schedule",
                        max_length=10,
                        verbose_name="trigger",
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("skipped", "Skipped"),
                        ],
                        default="pending",
                        max_length=10,
                        verbose_name="state",
                    ),
                ),
                (
                    "reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("error", "Raised an error"),
                            ("timeout", "Timed out"),
                            ("crashed", "Crashed"),
                            ("interrupted", "Interrupted by a shutdown"),
                            ("lost", "Lost with its scheduler"),
                            ("cancelled", "Cancelled"),
                            ("bad_action", "Bad action"),
                            ("prerequisite_failed", "A prerequisite failed"),
                            ("prerequisite_missing", "A prerequisite is missing"),
                            ("wait_timeout", "Gave up waiting"),
                            ("overlap", "An earlier run had not ended"),
                            ("missed", "Missed"),
                            ("disabled", "Paused"),
                        ],
                        db_default="",
                        default="",
                        max_length=20,
                        verbose_name="reason",
                    ),
                ),
                (
                    "started_at",
                    django_sched.models.fields.InstantField(blank=True, null=True, verbose_name="started at"),
                ),
                (
                    "finished_at",
                    django_sched.models.fields.InstantField(
                        blank=True, null=True, verbose_name="finished at"
                    ),
                ),
                ("duration", models.DurationField(blank=True, null=True, verbose_name="duration")),
                ("error", models.TextField(blank=True, db_default="", default="", verbose_name="error")),
                ("result", models.JSONField(blank=True, null=True, verbose_name="result")),
                ("output", models.TextField(blank=True, db_default="", default="", verbose_name="output")),
                ("progress_done", models.BigIntegerField(blank=True, null=True)),
                ("progress_total", models.BigIntegerField(blank=True, null=True)),
                ("used", models.JSONField(blank=True, null=True, verbose_name="runs used")),
                ("covers", models.BigIntegerField(db_default=1, default=1, verbose_name="occurrences")),
                ("covers_until", django_sched.models.fields.InstantField(blank=True, null=True)),
                (
                    "due_at",
                    django_sched.models.fields.InstantField(blank=True, null=True, verbose_name="due at"),
                ),
                ("sent_at", django_sched.models.fields.InstantField(blank=True, null=True)),
                (
                    "owner",
                    models.CharField(
                        blank=True, db_default="", default="", max_length=100, verbose_name="owner"
                    ),
                ),
                ("by_hand", models.BooleanField(db_default=False, default=False)),
                ("ignore_prerequisites", models.BooleanField(db_default=False, default=False)),
                (
                    "requested_by",
                    models.CharField(
                        blank=True, db_default="", default="", max_length=254, verbose_name="started by"
                    ),
                ),
                ("cancel_requested", models.BooleanField(db_default=False, default=False)),
                (
                    "cancelled_by",
                    models.CharField(
                        blank=True, db_default="", default="", max_length=254, verbose_name="cancelled by"
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="django_sched.task",
                        verbose_name="task",
                    ),
                ),
            ],
            options={
                "verbose_name": "run",
                "verbose_name_plural": "runs",
                "permissions": [("cancel_run", "Can cancel run")],
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["state", "scheduled_for"], name="sched_run_state")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("task", "scheduled_for", "attempt"), name="sched_run_unique"
                    )
                ],
            },
        ),
    ]
