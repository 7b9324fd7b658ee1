"""The checks behind `ekiden verify`. They use public HTTP alone, beside any other traffic."""
