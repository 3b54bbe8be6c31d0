//! `attach: dpdk`, on memif ports whose peers are real kernels. These need the feature `dpdk`.

mod faults;
mod site;
mod traffic;
mod visibility;
