"""Reading HDF5 directly and through h5py: headers, chunks, filters and handles."""
