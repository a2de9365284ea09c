from celery import shared_task


@shared_task(name="billing.send-invoices", time_limit=60)
def invoices(*args, **kwargs):
    pass
