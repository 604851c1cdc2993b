//! The base transport header, which follows UDP in every RoCEv2 packet.

/// The UDP destination port of RoCEv2.
pub const ROCE_PORT: u16 = 4791;
pub(super) const BTH_LEN: usize = 12;
pub(super) const DETH_LEN: usize = 8;
pub(super) const CNP_RESERVED_LEN: usize = 16;

const DEFAULT_PARTITION: [u8; 2] = [0xff, 0xff];
const BECN: u8 = 0x40;
const ACK_REQUEST: u8 = 0x80;

/// A transport (the top three bits) and an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(pub u8);

impl Opcode {
    pub const UD_SEND: Self = Self(0x64);
    pub const CNP: Self = Self(0x81);

    /// An RC SEND, WRITE or READ response: what a flow's bytes travel in.
    pub fn is_rc_data(self) -> bool {
        matches!(self.0, 0x00..=0x0b | 0x0d..=0x10 | 0x16 | 0x17)
    }

    /// An RC acknowledgement, positive or not.
    pub fn is_rc_ack(self) -> bool {
        matches!(self.0, 0x11 | 0x12)
    }

    /// Data that travels towards the QP that asked for it.
    pub fn is_read_response(self) -> bool {
        matches!(self.0, 0x0d..=0x10)
    }

    /// The length of the headers between the BTH and the payload.
    pub(super) fn extension_len(self) -> usize {
        match self.0 {
            0x81 => CNP_RESERVED_LEN,
            0x64 => DETH_LEN,
            0x65 => DETH_LEN + 4,
            // RC and UC number their operations alike.
            code => match code & 0x1f {
                0x03 | 0x05 | 0x09 | 0x0d | 0x0f..=0x11 | 0x16 | 0x17 => 4,
                0x12 => 12,
                0x06 | 0x0a | 0x0c | 0x1d => 16,
                0x0b | 0x1c => 20,
                0x13 | 0x14 => 28,
                _ => 0,
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    pub opcode: Opcode,
    /// Bytes, from 0 to 3, that round the payload up to whole words.
    pub pad: u8,
    pub destination_qpn: u32,
    pub ack_request: bool,
    pub psn: u32,
}

impl Bth {
    pub(super) fn parse(bytes: &[u8; BTH_LEN]) -> Self {
        Self {
            opcode: Opcode(bytes[0]),
            pad: bytes[1] >> 4 & 3,
            destination_qpn: u32::from_be_bytes([0, bytes[5], bytes[6], bytes[7]]),
            ack_request: bytes[8] & ACK_REQUEST != 0,
            psn: u32::from_be_bytes([0, bytes[9], bytes[10], bytes[11]]),
        }
    }

    pub(super) fn emit(&self) -> [u8; BTH_LEN] {
        let mut bytes = [0; BTH_LEN];
        bytes[0] = self.opcode.0;
        bytes[1] = self.pad << 4;
        bytes[2..4].copy_from_slice(&DEFAULT_PARTITION);
        bytes[4..8].copy_from_slice(&self.destination_qpn.to_be_bytes());
        bytes[4] = if self.opcode == Opcode::CNP { BECN } else { 0 };
        bytes[8..12].copy_from_slice(&self.psn.to_be_bytes());
        bytes[8] = if self.ack_request { ACK_REQUEST } else { 0 };
        bytes
    }
}

/// The UDP source port of a connected QP's packets, by the kernel's rule. Both ends get the same.
pub fn flow_source_port(flow_label: u32, qpn: u32, peer_qpn: u32) -> u16 {
    let label = match flow_label & 0xf_ffff {
        0 => {
            let product = u64::from(qpn) * u64::from(peer_qpn);
            let folded = product ^ product >> 20;
            (folded ^ folded >> 40) as u32 & 0xf_ffff
        }
        label => label,
    };
    0xc000 | ((label & 0x3fff) ^ label >> 14) as u16
}

/// A label that folds to `source_port`. It is never zero, which would leave the choice to the NIC.
pub fn flow_label_for(source_port: u16) -> u32 {
    1 << 14 | u32::from(source_port & 0x3fff ^ 1)
}
