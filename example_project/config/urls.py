from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView
from shop import views

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:django_sched_task_changelist")),
    path("order/", views.order, name="order"),
    path("order/<result_id>/", views.receipt, name="receipt"),
    path("admin/", admin.site.urls),
]
