//! Tests in guests with stock kernels. `scripts/test-vm` builds the guests and runs these.

// What several topics share.
mod cluster;
mod gateway;
mod site;

// The topics.
mod changes;
mod init;
mod ipsec;
mod kernels;
mod kubelet;
mod links;
mod nics;
mod package;
mod short;
mod zero_copy;
