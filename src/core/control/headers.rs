//! Caps are on payload and grants on the wire, so a flow's headers must be estimated.

use crate::units::{Bytes, wire_bytes};

/// How much of the estimate one report leaves standing.
const MEMORY: f32 = 0.875;

/// A flow's recent payload, and what that took on the wire.
#[derive(Debug, Clone, Copy)]
pub(super) struct HeaderShare {
    payload: f32,
    wire: f32,
}

impl HeaderShare {
    pub fn new(mtu: Bytes) -> Self {
        Self { payload: mtu.as_f64() as f32, wire: wire_bytes(mtu, mtu).as_f64() as f32 }
    }

    /// Only the `last` post of those `acked` has a known size, and it may be a tiny one that ends
    /// bulk data. The rest count as full packets: if they were smaller the cap holds the flow back,
    /// and a flow that is held back reports every post.
    #[inline]
    pub fn count(&mut self, acked: Bytes, last: Bytes, mtu: Bytes) {
        let last = last.min(acked);
        let earlier = if acked > last { wire_bytes(acked - last, mtu) } else { Bytes::ZERO };
        self.payload = self.payload * MEMORY + acked.max(Bytes::new(1)).as_f64() as f32;
        self.wire = self.wire * MEMORY + (earlier + wire_bytes(last, mtu)).as_f64() as f32;
    }

    /// Wire bytes per byte of payload.
    #[inline]
    pub fn factor(&self) -> f64 {
        f64::from(self.wire / self.payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MTU: Bytes = Bytes::kib(4);

    /// After many rounds of these reports, each of bytes acknowledged and the last post's size.
    fn factor(reports: &[(u64, u64)]) -> f64 {
        let mut share = HeaderShare::new(MTU);
        for &(acked, last) in reports.iter().cycle().take(100 * reports.len()) {
            share.count(Bytes::new(acked), Bytes::new(last), MTU);
        }
        share.factor()
    }

    #[test]
    fn a_tiny_write_that_ends_bulk_data_does_not_stand_for_it() {
        let packet = (4096, 4096);
        for reports in [&[(65_536, 0)][..], &[(65_540, 4)], &[packet, packet, packet, (4, 4)]] {
            assert!((1.02..1.03).contains(&factor(reports)), "{reports:?}");
        }
    }

    #[test]
    fn small_messages_pay_for_their_own_headers() {
        assert!((factor(&[(64, 64)]) - 146.0 / 64.0).abs() < 0.01);
    }
}
