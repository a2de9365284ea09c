"""Tasks that the site enqueues. On Django 6, `django.tasks` works in the place of its backport."""

from django_tasks import task

from shop.models import Order


@task
def send_receipt(order_id):
    """Tell a customer that their order has arrived."""
    order = Order.objects.get(pk=order_id)
    print(f"Thank you for ordering {order}.")
    return f"Sent a receipt for {order}."
