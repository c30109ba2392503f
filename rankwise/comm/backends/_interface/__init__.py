"""What a backend implements (`Transport`), and the rendezvous and host buffers that it works with."""
