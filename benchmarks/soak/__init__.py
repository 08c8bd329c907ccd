"""A long run of one daemon under several jobs, killed clients and a faulty bucket."""
