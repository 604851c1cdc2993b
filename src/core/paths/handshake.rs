//! How the two ends of a connection agree on lanes. Their daemons relay the [`Offer`]s, and may lose any.
//!
//! Either end may begin, or both. An end connects its lanes to the first offer that it hears, and
//! from then on echoes that offer's nonce. It sends through the other's mailbox only once its own
//! nonce has come back: an offer left from an earlier connection of the same QPs then does no harm.

use super::{LaneId, MAX_LANES, Move};
use std::num::NonZeroU32;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// After this many offers without an answer, the peer is taken to have no library.
const MAX_OFFERS: u8 = 20;
/// A request to move is sent when a trunk may be dead. The daemon sends each copy on another path.
const COPIES_OF_MOVE: usize = 4;

/// What one end has set up.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Terms {
    /// The numbers of its lanes' QPs.
    pub lanes: Vec<u32>,
    /// Its mailbox: where, under which key, and with room for how many descriptors.
    pub address: u64,
    pub key: u32,
    pub descriptors: u32,
    /// It can keep a receive completion from its program until the message has landed.
    pub withholds: bool,
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Offer {
    nonce: U32,
    echo: U32,
    address: U64,
    key: U32,
    descriptors: U32,
    /// Unused places hold zero.
    lanes: [U32; MAX_LANES],
    /// How often each QP has been asked to move, from the program's own.
    moves: [u8; MAX_LANES + 1],
    withholds: u8,
    wants_answer: u8,
    /// For each QP, the lane whose port it is to take at its latest move. Zero is none.
    like: [u8; MAX_LANES + 1],
}

impl Offer {
    /// A later version may add to its end.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (offer, _) = Self::read_from_prefix(bytes).ok()?;
        (offer.nonce != 0).then_some(offer)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.as_bytes().to_vec()
    }

    pub fn terms(&self) -> Terms {
        Terms {
            lanes: self.lanes.iter().map(|it| it.get()).take_while(|&it| it != 0).collect(),
            address: self.address.get(),
            key: self.key.get(),
            descriptors: self.descriptors.get(),
            withholds: self.withholds != 0,
        }
    }
}

#[derive(Debug)]
pub struct Handshake {
    own: Offer,
    peer: Option<Offer>,
    is_confirmed: bool,
    unanswered: u8,
}

impl Handshake {
    pub fn new(terms: &Terms, nonce: NonZeroU32) -> Self {
        let mut own = Offer {
            nonce: nonce.get().into(),
            address: terms.address.into(),
            key: terms.key.into(),
            descriptors: terms.descriptors.into(),
            withholds: terms.withholds.into(),
            ..Offer::new_zeroed()
        };
        own.lanes.iter_mut().zip(&terms.lanes).for_each(|(place, &number)| place.set(number));
        Self { own, peer: None, is_confirmed: false, unanswered: 0 }
    }

    /// Whether this end's lanes are connected, which they must be before [`Handshake::receive`].
    pub fn is_connected(&self) -> bool {
        self.peer.is_some()
    }

    /// The peer's terms, once this end may send.
    pub fn agreed(&self) -> Option<Terms> {
        self.peer.filter(|_| self.is_confirmed).map(|offer| offer.terms())
    }

    pub fn is_open(&self) -> bool {
        !self.is_confirmed && self.unanswered < MAX_OFFERS
    }

    /// The offer to send now, and again at intervals while it [is open](Handshake::is_open).
    pub fn offer(&mut self) -> Offer {
        self.unanswered = self.unanswered.saturating_add(1);
        Offer { wants_answer: (!self.is_confirmed).into(), ..self.own }
    }

    /// Returns the answer, if one is due, and the QPs that the peer wants moved.
    pub fn receive(&mut self, offer: Offer) -> (Option<Offer>, Vec<Move>) {
        let peer = self.peer.get_or_insert(Offer { moves: [0; _], ..offer });
        if peer.nonce != offer.nonce {
            return (None, Vec::new());
        }
        let before = std::mem::replace(&mut peer.moves, offer.moves);
        self.own.echo = offer.nonce;
        self.is_confirmed |= offer.echo == self.own.nonce;
        let moved = (0..=MAX_LANES).filter(|&lane| before[lane] != offer.moves[lane]);
        let like =
            |lane: LaneId| Some(offer.like[lane].into()).filter(|it| (1..=MAX_LANES).contains(it));
        let moves = moved.map(|lane| Move { lane, like: like(lane) }).collect();
        ((offer.wants_answer != 0).then(|| self.offer()), moves)
    }

    /// The offers that make the peer move its end of a QP, whose ACKs follow the peer's source port.
    pub fn ask_to_move(&mut self, Move { lane, like }: Move) -> Vec<Offer> {
        self.own.like[lane] = like.unwrap_or(0) as u8;
        self.own.moves[lane] = self.own.moves[lane].wrapping_add(1);
        vec![self.offer(); COPIES_OF_MOVE]
    }
}
