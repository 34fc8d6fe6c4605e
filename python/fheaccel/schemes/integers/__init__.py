"""What BGV and BFV share: all but the product of two ciphertexts.

A ciphertext modulo Q holds m modulo t if v = t * (c0 + c1 * s) is small modulo Q, and congruent
modulo t to m times its level's scale. That is BGV's ciphertext divided by t, and with the scale -Q
it is BFV's. The noise then lies below the message, as in CKKS, so the three schemes have the same
keys, key switching and change of modulus.
"""
