//! What can go wrong with the kernel, each as one line with its remedy.

use std::path::PathBuf;
use std::{fmt, io};

pub(super) type Result<T, E = KernelError> = std::result::Result<T, E>;

/// A failed request. Names that others chose are printed quoted, with control characters escaped.
#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot {action}: {refusal}{}", refusal.remedy())]
    Refused { action: String, refusal: Refusal },
    #[error("cannot {action} {}: {cause}; {remedy}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error, remedy: String },
    #[error(
        "this kernel lacks {}, or denies them to this process; use a distribution's Linux 6.1 or later",
        .0.join(" and ")
    )]
    MissingFeatures(Vec<&'static str>),
    #[error("missing {}; run as root, or grant the process these capabilities", .0.join(", "))]
    MissingCapabilities(Vec<String>),
    #[error("the driver of {link:?} refuses native XDP: {refusal}; {remedy}set `attach: tc` for this interface")]
    XdpRefused { link: String, refusal: Refusal, remedy: &'static str },
    #[error(
        "{link:?} has an XDP program that is not Causeway's (id {id}); \
         set `attach: tc` for this interface, or remove that program"
    )]
    ForeignXdp { link: String, id: u32 },
    #[error(
        "{link:?} has an {kind:?} qdisc, which has no egress hook; \
         replace it with a clsact qdisc, which takes the same filters"
    )]
    ForeignQdisc { link: String, kind: String },
    #[error("{link:?} exists but is not one end of Causeway's veth pair; rename or delete it")]
    NameTaken { link: String },
    #[error("the host port takes 1 to {most} queues, not {wanted}; list fewer cores in `workers.cores`")]
    QueueCount { wanted: u32, most: u32 },
    #[error(
        "`snat.ports` would leave the host none of its own outgoing ports ({ephemeral}); \
         narrow it, or widen net.ipv4.ip_local_port_range"
    )]
    NoPortsLeft { ephemeral: String },
    #[error("routing table {table} is the kernel's own; export routes to any but 0, 253, 254 and 255")]
    ReservedTable { table: u32 },
}

impl KernelError {
    /// The link vanished under the request. The monitor reports that too, so the caller may simply go on.
    pub fn is_link_gone(&self) -> bool {
        self.is(libc::ENODEV)
    }

    pub(super) fn is(&self, errno: i32) -> bool {
        matches!(self, Self::Refused { refusal, .. } if refusal.is(errno))
    }
}

/// An error number, with the kernel's own explanation when it gave one.
#[derive(Debug)]
pub struct Refusal {
    pub(super) cause: io::Error,
    pub(super) message: Option<String>,
}

impl Refusal {
    pub(super) fn is(&self, errno: i32) -> bool {
        self.cause.raw_os_error() == Some(errno)
    }

    fn remedy(&self) -> &'static str {
        if self.is(libc::EPERM) { "; run as root, or with CAP_NET_ADMIN" } else { "" }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => f.write_str(message.trim_end_matches(['.', '\n'])),
            None => self.cause.fmt(f),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Self { cause, message: None }
    }
}

/// Names what was being attempted, in words that follow "cannot".
pub(super) trait Context<T> {
    fn context<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<Refusal>> Context<T> for Result<T, E> {
    fn context<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|refusal| KernelError::Refused { action: action().into(), refusal: refusal.into() })
    }
}

/// Takes the error numbers that mean "already so" for success.
pub(super) fn tolerate(outcome: Result<(), Refusal>, errnos: &[i32]) -> Result<(), Refusal> {
    match outcome {
        Err(refusal) if errnos.iter().any(|&errno| refusal.is(errno)) => Ok(()),
        other => other,
    }
}

/// Takes every step, whichever fail, and gives the first failure.
pub(super) fn attempt_all(steps: impl Iterator<Item = Result<()>>) -> Result<()> {
    steps.collect::<Vec<_>>().into_iter().collect()
}
