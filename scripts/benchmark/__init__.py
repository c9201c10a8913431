"""The benchmark. Each measure drives the installed `ptaskd` as a user would, and checks that the work was done."""
