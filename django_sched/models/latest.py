from django_sched.models.run import RunQuerySet

for_the_task = RunQuerySet.without_own_arguments
