"""In: a formula for one leaf. Out: a function of trees, under any trace and on any mesh."""
