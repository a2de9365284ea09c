from django.db import transaction
from django.forms import modelform_factory
from django.http import Http404
from django.shortcuts import redirect, render
from django_tasks.exceptions import TaskResultDoesNotExist

from shop.models import Order
from shop.tasks import send_receipt

OrderForm = modelform_factory(Order, fields=["product", "quantity", "region"])


def order(request):
    form = OrderForm(request.POST or None, initial={"quantity": 1})
    if form.is_valid():
        with transaction.atomic():  # the order and its job are stored together, or not at all
            result = send_receipt.enqueue(form.save().pk)
        return redirect("receipt", result.id)
    return render(request, "shop/order.html", {"form": form})


def receipt(request, result_id):
    try:
        result = send_receipt.get_result(result_id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    return render(request, "shop/order.html", {"result": result})
