//! A tap on a Soft-RoCE interface that lets only marked packets and CNPs through.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX,
    BPF_MSH, BPF_RET,
};
use rocecc_core::wire::{Opcode, ROCE_PORT};
use socket2::{Domain, SockFilter, Socket, Type};

/// Enough for a whole CNP over IPv6, and for any other packet's headers.
const CAPTURED_LEN: usize = 128;
/// A queued capture is charged as the whole packet, and under DCTCP a whole window may be marked.
const RECEIVE_BUFFER: usize = 4 << 20;

/// Each packet read starts at its IP header, and is of the same family as `address`.
pub fn open(interface: &str, address: IpAddr) -> io::Result<Socket> {
    // Asking for one protocol, not for all, keeps the host's outgoing packets off this path.
    let ether_type = if address.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
    let protocol = i32::from((ether_type as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol.into()))?;
    socket.attach_filter(&filter(address))?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    let link = nix::ifaddrs::getifaddrs()?
        .filter(|entry| entry.interface_name == interface)
        .find_map(|entry| entry.address?.as_link_addr().copied())
        .ok_or(io::ErrorKind::NotFound)?;
    nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
    Ok(socket)
}

fn filter(address: IpAddr) -> [SockFilter; 12] {
    let step = |code: u32, operand: u32| SockFilter::new(code as u16, 0, 0, operand);
    let skip = |value: u32, if_equal: u8, if_not: u8| {
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, if_equal, if_not, value)
    };
    let (protocol_at, load_header_len, marked) = match address {
        IpAddr::V4(_) => (9, step(BPF_LDX | BPF_B | BPF_MSH, 0), 0x03),
        IpAddr::V6(_) => (6, step(BPF_LDX | BPF_IMM, 40), 0x30),
    };
    [
        step(BPF_LD | BPF_B | BPF_ABS, protocol_at),
        skip(libc::IPPROTO_UDP as u32, 0, 9),
        load_header_len,
        // The UDP destination port.
        step(BPF_LD | BPF_H | BPF_IND, 2),
        skip(ROCE_PORT.into(), 0, 6),
        // The opcode.
        step(BPF_LD | BPF_B | BPF_IND, 8),
        skip(Opcode::CNP.0.into(), 3, 0),
        // The byte that holds ECN.
        step(BPF_LD | BPF_B | BPF_ABS, 1),
        step(BPF_ALU | BPF_AND, marked),
        skip(marked, 0, 1),
        step(BPF_RET, CAPTURED_LEN as u32),
        step(BPF_RET, 0),
    ]
}
