//! Black-box tests: real traffic through the real `dpd`, in networks from `causeway-lab`. They need root.

// What several topics share.
mod cluster;
mod kernel_state;
mod manual;
mod plugins;
mod reports;

// The topics.
mod access;
mod boot;
mod changes;
mod clients;
mod cni;
mod coexistence;
mod defaults;
mod demo;
mod diagnosis;
mod fleet;
mod floods;
mod forwarding;
mod host_network;
mod host_traffic;
mod isolation;
mod kernel_path;
mod monitoring;
mod networks;
mod reloads;
mod restarts;
mod rules;
mod services;
mod startup;
mod stories;
mod traffic;
mod upkeep;
mod watching;
