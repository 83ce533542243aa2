"""A Django producer: a purchase and its message commit together, with no broker in the request.

It needs Django, and shares the order service's database; that service sends the message. Start
orders.tac once to make the tables. Then, from this folder, with the service running or not:

    python order_checkout.py runserver
    curl localhost:8000/checkout -d sku=book -d quantity=2
    curl localhost:8080/orders/ID
"""

from uuid import uuid4

import order_store
from django import forms
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connection, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST
from order_app import ORDERS, Placed, app

from twisted_stream.sql import Outbox

outbox = Outbox(app)


class Purchase(forms.Form):
    sku = forms.CharField(max_length=100)
    quantity = forms.IntegerField(min_value=1, max_value=1000)


@require_POST
def check_out(request: HttpRequest) -> JsonResponse:
    form = Purchase(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = Placed(uuid4().hex, **form.cleaned_data)
    with transaction.atomic(), connection.cursor() as cursor:
        outbox.add(connection, ORDERS, order, key=order.order_id)
        cursor.execute(
            "insert into purchases values (%s, %s, %s)", [order.order_id, order.sku, order.quantity]
        )
    return JsonResponse({"order_id": order.order_id}, status=202)


urlpatterns = [path("checkout", check_out)]


def configure() -> None:
    """What a larger project has in settings.py."""
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": order_store.path()}
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["localhost", "127.0.0.1"],
        DATABASES={"default": database},
    )


if __name__ == "__main__":
    configure()
    execute_from_command_line()
