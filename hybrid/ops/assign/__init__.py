"""fill_, copy_ and axpy."""
