"""Mail about tasks in trouble: `outbox` lists the runs, `streaks` makes alerts, and `mailer` sends them."""
