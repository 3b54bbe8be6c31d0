//! Stand-ins for the programs of one run of `dpd`.

use std::os::fd::AsRawFd;

use causeway_control::kernel::Programs;
use causeway_lab::StubProgram;
use netlink_packet_core::{NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption};

/// The programs of one run of `dpd`.
pub struct Generation {
    pub xdp: StubProgram,
    pub ingress: StubProgram,
    pub egress: StubProgram,
}

impl Generation {
    pub fn load() -> Self {
        Self { xdp: StubProgram::xdp(), ingress: StubProgram::tc(), egress: StubProgram::tc() }
    }

    pub fn all(&self) -> Programs<'_> {
        Programs { xdp: self.xdp.program(), ..self.tc() }
    }

    /// Renames its ingress filter to say whose the XDP program is, as the first release did.
    pub fn name_as_first_release(&self, link: u32) {
        let mut message = TcMessage::default();
        (message.header.index, message.header.handle) = (link as i32, 0xca05.into());
        message.header.parent = TcHandle { major: u16::MAX, minor: TcHandle::MIN_INGRESS };
        message.header.info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let options = [
            TcFilterBpfOption::ProgFd(self.ingress.fd.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(format!("causeway:clsact:xdp={}", self.xdp.id)),
        ];
        message.attributes =
            vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewTrafficFilter(message));
        request.header.flags = NLM_F_REQUEST | NLM_F_REPLACE;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE).unwrap().send(&bytes, 0).unwrap();
    }

    pub fn tc(&self) -> Programs<'_> {
        Programs { xdp: None, ingress: self.ingress.program(), egress: self.egress.program() }
    }
}
