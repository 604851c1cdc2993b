//! Port counters under each vendor's names, made to rise only.

use std::path::Path;

/// One thing that NICs count.
#[derive(Debug)]
pub struct Quantity {
    pub metric: &'static str,
    pub help: &'static str,
    /// Files under the port's folder. The first group with a readable file counts, as its sum.
    sources: &'static [&'static [&'static str]],
}

/// These two count words of four bytes, and only drivers that answer management datagrams have them.
const SENT_WORDS: &str = "counters/port_xmit_data";
const RECEIVED_WORDS: &str = "counters/port_rcv_data";

/// In each list of sources the order is mlx5, irdma, bnxt_re, ionic, hns, rxe.
pub const CNPS_RECEIVED: Quantity = Quantity {
    metric: "port_cnps_received_total",
    help: "CNPs that the NIC received, whether it obeyed them or not (rp_cnp_handled + rp_cnp_ignored, cnpHandled + cnpIgnored, rx_cnp_pkts, rx_rdma_cnp_pkts, rx_cnp_pkt).",
    sources: &[
        &["hw_counters/rp_cnp_handled", "hw_counters/rp_cnp_ignored"],
        &["hw_counters/cnpHandled", "hw_counters/cnpIgnored"],
        &["hw_counters/rx_cnp_pkts"],
        &["hw_counters/rx_rdma_cnp_pkts"],
        &["hw_counters/rx_cnp_pkt"],
    ],
};

pub const QUANTITIES: [&Quantity; 7] = [
    &CNPS_RECEIVED,
    &Quantity {
        metric: "port_cnps_sent_total",
        help: "CNPs that the NIC sent (np_cnp_sent, cnpSent, tx_cnp_pkts, tx_rdma_cnp_pkts, tx_cnp_pkt).",
        sources: &[
            &["hw_counters/np_cnp_sent"],
            &["hw_counters/cnpSent"],
            &["hw_counters/tx_cnp_pkts"],
            &["hw_counters/tx_rdma_cnp_pkts"],
            &["hw_counters/tx_cnp_pkt"],
        ],
    },
    &Quantity {
        metric: "port_marked_packets_received_total",
        help: "RoCE packets that arrived with a CE mark (np_ecn_marked_roce_packets, RxECNMrkd, rx_ecn_marked_pkts, rx_rdma_ecn_pkts).",
        sources: &[
            &["hw_counters/np_ecn_marked_roce_packets"],
            &["hw_counters/RxECNMrkd"],
            &["hw_counters/rx_ecn_marked_pkts"],
            &["hw_counters/rx_rdma_ecn_pkts"],
        ],
    },
    &Quantity {
        metric: "port_sequence_errors_total",
        help: "NAKs received for packets lost or out of order (packet_seq_err, seq_err_naks_rcvd, req_rx_pkt_seq_err, rcvd_seq_err).",
        sources: &[
            &["hw_counters/packet_seq_err"],
            &["hw_counters/seq_err_naks_rcvd"],
            &["hw_counters/req_rx_pkt_seq_err"],
            &["hw_counters/rcvd_seq_err"],
        ],
    },
    &Quantity {
        metric: "port_ack_timeouts_total",
        help: "Times that an acknowledgement did not come (local_ack_timeout_err, to_retransmits, tx_rdma_ack_timeout).",
        sources: &[
            &["hw_counters/local_ack_timeout_err"],
            &["hw_counters/to_retransmits"],
            &["hw_counters/tx_rdma_ack_timeout"],
        ],
    },
    &Quantity {
        metric: "port_sent_bytes_total",
        help: "All that the port sent, paced or not (port_xmit_data times 4, ip4OutOctets + ip6OutOctets, tx_bytes, tx_rdma_ucast_bytes).",
        sources: &[
            &[SENT_WORDS],
            &["hw_counters/ip4OutOctets", "hw_counters/ip6OutOctets"],
            &["hw_counters/tx_bytes"],
            &["hw_counters/tx_rdma_ucast_bytes"],
        ],
    },
    &Quantity {
        metric: "port_received_bytes_total",
        help: "All that the port received (port_rcv_data times 4, ip4InOctets + ip6InOctets, rx_bytes, rx_rdma_ucast_bytes).",
        sources: &[
            &[RECEIVED_WORDS],
            &["hw_counters/ip4InOctets", "hw_counters/ip6InOctets"],
            &["hw_counters/rx_bytes"],
            &["hw_counters/rx_rdma_ucast_bytes"],
        ],
    },
];

/// What shows that packets had to be sent again, beside the NAKs and timeouts in [`QUANTITIES`].
const RESENDS: [&Quantity; 3] = [
    &Quantity {
        metric: "port_retransmissions_total",
        help: "Adaptive retransmissions, or packets sent again (roce_adp_retrans, tx_rdma_retx_pkts).",
        sources: &[&["hw_counters/roce_adp_retrans"], &["hw_counters/tx_rdma_retx_pkts"]],
    },
    &Quantity {
        metric: "port_out_of_sequence_total",
        help: "Packets that arrived after a gap (out_of_sequence, oos_drop_count, resp_rx_outouf_seq, out_of_seq_request).",
        sources: &[
            &["hw_counters/out_of_sequence"],
            &["hw_counters/oos_drop_count"],
            // The firmware spells it so.
            &["hw_counters/resp_rx_outouf_seq"],
            &["hw_counters/out_of_seq_request"],
        ],
    },
    &Quantity {
        metric: "port_out_of_buffer_total",
        help: "Packets that found no receive posted (out_of_buffer, rx_out_of_buffer, resp_rx_outof_buf, send_rnr_err).",
        sources: &[
            &["hw_counters/out_of_buffer"],
            &["hw_counters/rx_out_of_buffer"],
            &["hw_counters/resp_rx_outof_buf"],
            &["hw_counters/send_rnr_err"],
        ],
    },
];

/// A link that is down for a second between two scrapes shows nowhere else.
const LINK_DOWNS: Quantity = Quantity {
    metric: "port_link_downs_total",
    help: "Times that the link went down (link_downed).",
    sources: &[&["counters/link_downed"], &["hw_counters/link_downed"]],
};

pub fn all() -> impl Iterator<Item = &'static Quantity> {
    QUANTITIES.into_iter().chain(RESENDS).chain([&LINK_DOWNS])
}

/// A fall that would be a larger step than this across 32 bits is a reset, not a wrap.
const LARGEST_STEP_OVER_A_WRAP: u64 = 1 << 26;

/// One file's count, carried over resets and wraps.
#[derive(Clone, Copy, Debug, Default)]
struct Rising {
    last: Option<u64>,
    total: u64,
}

impl Rising {
    fn update(&mut self, reading: u64) -> u64 {
        let step = match self.last.replace(reading) {
            None => reading,
            Some(last) if reading >= last => reading - last,
            Some(last) => u32::try_from(last)
                .map(|last| u64::from((reading as u32).wrapping_sub(last)))
                .ok()
                .filter(|&step| step <= LARGEST_STEP_OVER_A_WRAP)
                // What a reset counter shows cannot be placed in time, so it counts for nothing.
                .unwrap_or(0),
        };
        self.total = self.total.saturating_add(step);
        self.total
    }
}

/// One quantity of one port.
#[derive(Debug)]
pub struct Counter {
    pub quantity: &'static Quantity,
    files: [Rising; 2],
}

impl Counter {
    pub fn new(quantity: &'static Quantity) -> Self {
        Self { quantity, files: Default::default() }
    }

    /// `None` while the port has no such counter, or it is unreadable or `N/A`: unknown is not zero.
    pub fn read(&mut self, port: &Path) -> Option<u64> {
        let number =
            |file: &str| std::fs::read_to_string(port.join(file)).ok()?.trim().parse().ok();
        self.quantity.sources.iter().find_map(|group| {
            let mut readable = false;
            for (file, count) in group.iter().zip(&mut self.files) {
                readable |= number(file).map(|reading| count.update(reading)).is_some();
            }
            let sum = self.files.iter().fold(0u64, |sum, count| sum.saturating_add(count.total));
            let unit = if matches!(group, [SENT_WORDS | RECEIVED_WORDS]) { 4 } else { 1 };
            readable.then(|| sum.saturating_mul(unit))
        })
    }
}
