"""The stated limits. Past each one, input is refused at once or cut with a mark."""

from datetime import timedelta

SCHEDULE_LENGTH = 500
DURATION = timedelta(days=36_500)
YEARS = range(1900, 9000)
DESCRIPTION_LENGTH = 1_000_000
JSON_DEPTH = 100
MYSQL_JSON_DEPTH = 30  # MariaDB refuses anything much deeper
ARGUMENT_BYTES = 256 * 1024
RESULT_BYTES = 256 * 1024
OUTPUT_BYTES = 256 * 1024
ERROR_CHARACTERS = 64 * 1024
PREREQUISITES = 500
TAGS = 50  # of one task
TAG_LENGTH = 100
RETRIES = 1_000
SNOOZES = 1_000  # of one run
PARTS = 10_000
SOURCE_RESULT_BYTES = 4 * 1024 * 1024  # of a task that another fans out over
INPUTS = 10_000  # runs of one prerequisite that one run needs
KEY_LENGTH = 200
CLASS_PATH_LENGTH = 200
ENQUEUED_AT_ONCE = 1_000_000
LOCK_LENGTH = 200
CATCH_UP = 1_000
BACKFILL = 10_000
CALLBACK_TIME = timedelta(minutes=1)
BLOCKED_LOOP = timedelta(minutes=1)  # for which one job may hold up the others on a shared event loop
JOBS_AT_ONCE = 100_000  # on one executor
WORKER_JOBS = 50_000
WORKER_GROWTH_BYTES = 256 * 1024 * 1024
METRIC_TASKS = 1_000  # that get series of their own
UNFINISHED_RUNS = 20_000  # of one task
LISTED_RUNS = 100_000
FAILURES = 10_000  # one-off runs that are grouped by task and error
IMPORT_BYTES = 256 * 1024 * 1024
CRONTAB_LINE = 10_000
CRONTAB_VARIABLES = 200
RUN_SELECTED = 1_000  # tasks run, or runs cancelled or retried, by one action in the admin
