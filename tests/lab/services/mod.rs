//! What a Service means. Every case runs against `dpd` and against the real kube-proxy, on a real API server.

/// Makes the tests `dpd::NAME` and `kube_proxy::NAME` of each function.
macro_rules! against_both {
    ($($case:ident),* $(,)?) => {
        against_both!(@ dpd, Dpd, $($case)*);
        against_both!(@ kube_proxy, KubeProxy, $($case)*);
    };
    (@ $module:ident, $proxy:ident, $($case:ident)*) => {
        mod $module {
            use crate::services::gateway::{Case, Proxy};
            $(#[test]
            fn $case() {
                super::$case(&Case::new(Proxy::$proxy));
            })*
        }
    };
}

mod backends;
mod differences;
mod flows;
mod frontends;
mod gateway;
mod health;
mod near_misses;
mod refusals;
mod sources;
