//! The programs in the kernel, frame by frame.
