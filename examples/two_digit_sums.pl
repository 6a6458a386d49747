% The sum of two numbers of two digits each, added by columns. A network gives the probabilities of the digits.
t(_)::digit(I,0); t(_)::digit(I,1); t(_)::digit(I,2); t(_)::digit(I,3); t(_)::digit(I,4);
t(_)::digit(I,5); t(_)::digit(I,6); t(_)::digit(I,7); t(_)::digit(I,8); t(_)::digit(I,9) :- between(0,3,I).

column(I,J,S) :- digit(I,A), digit(J,B), S is A+B.
sum(S) :- column(0,2,Tens), column(1,3,Units), S is 10*Tens+Units.

query(sum(_)).
